"""Answer a list of questions at once, without a server.

python examples/offline_batch.py [MODEL]
"""

import sys

from jaxserve import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = ["What is the capital of France?", "Name three fruits.", "Why is the sky blue?"]

with LLM(model) as llm:
    conversations = [[{"role": "user", "content": question}] for question in questions]
    outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=48))

for question, output in zip(questions, outputs, strict=True):
    # One that fails has its error set, and the others still complete.
    print(f"{question} -> {output.error or output.outputs[0].text!r}")
