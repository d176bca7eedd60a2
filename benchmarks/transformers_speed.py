"""Tokens a second of transformers' `generate` on the workloads of versus.py. Usage: transformers_speed.py [DTYPE]"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM
from versus import WORKLOADS

dtype = sys.argv[1] if len(sys.argv) > 1 else "bfloat16"
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)


def seconds(count: int, at_once: int, input_len: int, output_len: int) -> float:
    started = time.monotonic()
    for _ in range(count // at_once):
        ids = torch.randint(100, 30_000, (at_once, input_len))
        lengths = {"min_new_tokens": output_len, "max_new_tokens": output_len}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    return time.monotonic() - started


seconds(4, 4, 32, 8)
rates = {}
for name, (count, at_once, input_len, output_len) in WORKLOADS.items():
    tokens = count * (input_len if name == "prefill" else output_len)
    rates[name] = tokens / seconds(count, at_once, input_len, output_len)
print(json.dumps(rates))
