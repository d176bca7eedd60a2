"""Bytes, speed and perplexity of one model in 16 bits, int8, FP8 and int4, in alternating rounds.

python benchmarks/quantised.py INT4_FOLDER

benchmarks/quantise_int4.py writes that folder. The text is the start of the language reference that comes with Python.
"""

import argparse
import math
import time
from contextlib import ExitStack
from pydoc_data.topics import topics
from random import Random
from statistics import fmean, median

from jaxserve import LLM, SamplingParams

WINDOWS, WINDOW = 8, 512
# Requests at once, and tokens in and out.
WORKLOADS = {"one stream": (1, 8, 48), "16 streams": (16, 8, 32), "prefill": (1, 1024, 1)}


def perplexity(llm: LLM, tokens: list[int]) -> float:
    prompts = [tokens[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    scored = (pair for o in outputs for pair in zip(o.prompt_token_ids, o.prompt_logprobs or [], strict=True))
    return math.exp(-fmean(entries[token].logprob for token, entries in scored if entries))


def speed(llm: LLM, count: int, input_len: int, output_len: int) -> float:
    prompts = [Random().choices(range(100, 10_000), k=input_len) for _ in range(count)]
    started = time.monotonic()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True), use_tqdm=False)
    return count * max(input_len, output_len) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("int4_folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parsed = parser.parse_args()
    forms = {name: (parsed.model, name if name != "bfloat16" else None) for name in ("bfloat16", "int8", "fp8")}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(LLM(model, quantization=method, max_num_seqs=16, standby_core=False))
            for name, (model, method) in (forms | {"int4": (parsed.int4_folder, None)}).items()
        }
        rounds = [
            {(name, work): speed(llm, *sizes) for name, llm in engines.items() for work, sizes in WORKLOADS.items()}
            for _ in range(4)
        ][1:]
        tokens = engines["bfloat16"].get_tokenizer().encode("\n".join(topics[key] for key in sorted(topics))[:40_000])
        for name, llm in engines.items():
            rates = ", ".join(f"{work} {median(each[name, work] for each in rounds):.1f}" for work in WORKLOADS)
            size = llm._front.info.weight_bytes
            print(f"{name}: {size:,} bytes; perplexity {perplexity(llm, tokens):.2f}; tokens a second: {rates}")


if __name__ == "__main__":
    main()
