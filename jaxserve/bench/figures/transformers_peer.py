"""A peer: transformers' `generate`. Usage: python -m jaxserve.bench.figures.transformers_peer [DTYPE [MODEL]]"""

import json
import sys

from jaxserve.bench.figures.harness import MODEL, timed
from jaxserve.bench.figures.speed import WORKLOADS, Workload


def main(dtype: str = "bfloat16", name: str = MODEL) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def run(work: Workload) -> None:
        lengths = {"min_new_tokens": work.output_len, "max_new_tokens": work.output_len}
        for _ in range(work.requests // work.at_once):
            ids = torch.randint(100, 30_000, (work.at_once, work.input_len))
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    run(Workload("Warm-up", 4, 4, 32, 8))
    print(json.dumps({key: work.counted_tokens / timed(run, work)[0] for key, work in WORKLOADS.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
