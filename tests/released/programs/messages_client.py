from anthropic import Anthropic

client = Anthropic(base_url="http://127.0.0.1:8000", api_key="none")
message = client.messages.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=64, messages=[{"role": "user", "content": "Name a fruit."}]
)
print(message.content[0].text)
