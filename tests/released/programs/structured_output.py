from pydantic import BaseModel

from jaxserve import LLM, SamplingParams, StructuredOutputsParams


class Fruit(BaseModel, extra="forbid"):  # Otherwise the schema lets a model add properties of its own.
    name: str
    is_sweet: bool


llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(max_tokens=100, temperature=0, structured_outputs=StructuredOutputsParams(json=Fruit))
(output,) = llm.chat([{"role": "user", "content": "Describe a pear in JSON."}], params)
print(Fruit.model_validate_json(output.outputs[0].text))
