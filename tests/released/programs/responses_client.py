from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
response = client.responses.create(model="HuggingFaceTB/SmolLM2-135M-Instruct", input="Name a fruit.")
print(response.output_text)
