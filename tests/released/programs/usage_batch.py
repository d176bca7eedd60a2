from jaxserve import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
for output in llm.generate(["The capital of France is", "1, 2, 3,"], SamplingParams(max_tokens=12)):
    print(output.error or output.outputs[0].text)
print(llm.chat([{"role": "user", "content": "Name a fruit."}], SamplingParams(temperature=0))[0].outputs[0].text)
