"""Answer a dataset of questions on a Ray cluster, with an engine on each GPU, or one on the CPU.

    pip install ".[ray]" && python examples/ray_batch.py [MODEL]

It joins the cluster that RAY_ADDRESS names, or starts one on this machine.
"""

import sys

import ray

from jaxserve import SamplingParams
from jaxserve.ray import generate, init

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
countries = ["France", "Japan", "Kenya", "Peru", "Canada", "Norway", "Egypt", "India"]

init()  # Unlike ray.init(), it keeps a new cluster from querying the clouds' metadata addresses.
# A real job would start with ray.data.read_parquet or read_json, and end with answers.write_parquet.
questions = ray.data.from_items(
    [
        {"country": country, "messages": [{"role": "user", "content": f"What is the capital of {country}?"}]}
        for country in countries
    ]
)
answers = generate(questions, model, SamplingParams(temperature=0.3, max_tokens=24), seed=0)
for row in answers.iter_rows():
    print(f"{row['country']}: {row['error'] or row['generated_text']!r}")
