from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
town = {"type": "object", "properties": {"town": {"enum": ["Oslo", "Lima"]}}, "required": ["town"]}
reply = client.chat.completions.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    messages=[{"role": "user", "content": "What time is it in Oslo?"}],
    tools=[{"type": "function", "function": {"name": "get_time", "parameters": town}}],
    tool_choice={"type": "function", "function": {"name": "get_time"}},
)
print(reply.choices[0].message.tool_calls)
