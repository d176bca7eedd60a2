from jaxserve import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.generate("The capital of France is", SamplingParams(temperature=0))[0].outputs[0].text)
