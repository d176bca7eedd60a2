from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", messages=messages, stream=True
):
    print(chunk.choices[0].delta.content or "", end="")
