"""What drafts and the host's pages save, against the same engine without them, in alternating rounds.

python benchmarks/reuse.py drafts|draft_model|swap
"""

import inspect
import sys
import textwrap
import time
from random import Random
from statistics import median
from typing import Any

from jaxserve import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS: dict[str, Any] = {"standby_core": False, "max_model_len": 8192}
CODE = inspect.getsource(textwrap.indent) + inspect.getsource(textwrap.shorten)
CHATS = {
    "copy and edit": [
        f"Rewrite this code with `text` renamed to `source`. Change nothing else.\n\n```python\n{CODE}```"
    ],
    "open chat": ["Tell me about the history of bridges.", "Write a short story about a fox.", "How do tides work?"],
}


def drafts(model: str = MODEL, method: dict[str, Any] | None = None) -> None:
    """One stream's tokens a second after its first token, which the prefix cache makes cheap."""
    method, params = method or {"method": "ngram"}, SamplingParams(temperature=0, max_tokens=128)
    with LLM(model, **OPTIONS) as plain, LLM(model, **OPTIONS, speculative_config=method) as drafting:
        for name, prompts in CHATS.items():
            rates: dict[LLM, list[float]] = {plain: [], drafting: []}
            texts = {}
            for _ in range(4):
                for llm, found in rates.items():
                    started = time.monotonic()
                    outputs = [llm.chat([{"role": "user", "content": p}], params, use_tqdm=False)[0] for p in prompts]
                    found.append(sum(len(o.outputs[0].token_ids) for o in outputs) / (time.monotonic() - started))
                    texts[llm] = [output.outputs[0].text for output in outputs]
            without, with_them = (median(found[1:]) for found in rates.values())
            print(f"{name}: {without:.1f} and {with_them:.1f} tokens a second ({with_them / without:.2f} x)")
            print(f"  The same text: {texts[plain] == texts[drafting]}. It starts {texts[plain][0][:150]!r}")


def draft_model() -> None:
    drafts("HuggingFaceTB/SmolLM2-1.7B-Instruct", {"model": MODEL})


def swap() -> None:
    """Time to first token for a conversation of 2,000 tokens that another has pushed out of the pool."""
    for space in 0, 1:
        with LLM(MODEL, **OPTIONS | {"max_model_len": 2048}, num_gpu_blocks_override=128, swap_space=space) as llm:
            prompts, times = [Random(seed).choices(range(100, 10_000), k=2000) for seed in range(2)], []
            for turn in range(5):
                started = time.monotonic()
                llm.generate(prompts[turn % 2] + [turn], SamplingParams(max_tokens=1), use_tqdm=False)
                times.append(time.monotonic() - started)
        print(f"swap_space {space}: {median(times[2:]):.2f} s")


if __name__ == "__main__":
    {"drafts": drafts, "draft_model": draft_model, "swap": swap}[sys.argv[1]]()
