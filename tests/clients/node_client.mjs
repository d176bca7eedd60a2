// Drives a server with OpenAI's SDK for Node. Usage: node node_client.mjs BASE_URL
import assert from "node:assert/strict";
import OpenAI from "openai";
import { VERSION } from "openai/version";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "none", maxRetries: 0 });
const model = (await client.models.list()).data[0].id;
const plain = { model, temperature: 0 };
const messages = [{ role: "user", content: "hi" }];
const schema = { type: "object", properties: { x: { enum: [1, 2] } }, required: ["x"], additionalProperties: false };

const whole = await client.chat.completions.create({ ...plain, messages, max_tokens: 6 });
const streamed = await client.chat.completions.stream({ ...plain, messages, max_tokens: 6 }).finalChatCompletion();
assert.equal(streamed.choices[0].message.content, whole.choices[0].message.content);
assert.equal(whole.id, `chatcmpl-${whole._request_id}`);

const response = await client.responses.create({ ...plain, input: "hi", max_output_tokens: 6 });
assert.equal(response.output_text, whole.choices[0].message.content);

const called = await client.chat.completions
  .stream({
    ...plain,
    messages,
    tools: [{ type: "function", function: { name: "f", parameters: schema, strict: true } }],
    tool_choice: { type: "function", function: { name: "f" } },
  })
  .finalChatCompletion();
assert.ok([1, 2].includes(called.choices[0].message.tool_calls[0].function.parsed_arguments.x));

const asked = await client.responses
  .stream({
    ...plain,
    input: "hi",
    tools: [{ type: "function", name: "f", parameters: schema, strict: true }],
    tool_choice: { type: "function", name: "f" },
  })
  .finalResponse();
assert.ok([1, 2].includes(JSON.parse(asked.output[0].arguments).x));

const format = { type: "json_schema", name: "answer", schema };
const shaped = await client.responses.stream({ ...plain, input: "hi", text: { format } }).finalResponse();
assert.ok([1, 2].includes(JSON.parse(shaped.output[0].content[0].text).x));

await assert.rejects(client.completions.create({ model, prompt: "a", n: 0 }), { status: 400, param: "n" });
console.log(`openai ${VERSION} works`);
