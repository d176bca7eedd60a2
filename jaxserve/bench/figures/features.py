"""What drafts, grammars and quantisation gain or cost, with `LLM`."""

import inspect
import math
import textwrap
from collections import defaultdict
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import fmean, median, quantiles
from typing import Any

from jaxserve import LLM, SamplingParams, StructuredOutputsParams
from jaxserve.bench.figures.harness import PEOPLE, QUIET, Rows, Setup, timed
from jaxserve.bench.workloads import random_jobs

_CODE = inspect.getsource(textwrap.indent) + inspect.getsource(textwrap.shorten)
_QUESTIONS = {
    "copying code with an edit": [
        f"Rewrite this code with `text` renamed to `source`. Change nothing else.\n\n```python\n{_CODE}```"
    ],
    "open chat": ["Tell me about the history of bridges.", "Write a short story about a fox.", "How do tides work?"],
}


def _answer(llm: LLM, questions: list[str]) -> list[int]:
    params = SamplingParams(temperature=0, max_tokens=128)
    tokens: list[int] = []
    for question in questions:
        [output] = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        tokens += output.outputs[0].token_ids
    return tokens


def _compare_drafts(setup: Setup, model: str, config: dict[str, Any], title: str) -> Rows:
    rows = {}
    options: dict[str, Any] = QUIET | {"max_model_len": 8192}
    with LLM(model, **options) as plain, LLM(model, **options, speculative_config=config) as drafting:
        for task, questions in _QUESTIONS.items():
            is_same = _answer(plain, questions) == _answer(drafting, questions)  # This also caches the prompts.
            rates = defaultdict(list)
            for llm in [plain, drafting] * setup.rounds:
                seconds, tokens = timed(_answer, llm, questions)
                rates[llm].append(len(tokens) / seconds)
            without, with_drafts = map(median, rates.values())
            result = f"{without:.3g}; {with_drafts:.3g} tokens/s; ratio {with_drafts / without:.1f}"
            rows[f"{title}, {task}: without; with"] = result if is_same else f"{result}. The texts differ"
    return rows


def drafts(setup: Setup) -> Rows:
    return _compare_drafts(setup, setup.model, {"method": "ngram"}, "`ngram` drafts")


def draft_model(setup: Setup) -> Rows:
    large = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    return _compare_drafts(setup, large, {"model": setup.model}, "Drafts for SmolLM2-1.7B-Instruct")


def _list_people(llm: LLM, max_tokens: int, schema: dict[str, Any] | None) -> None:
    wanted = StructuredOutputsParams(json=schema) if schema else None
    chats = [[{"role": "user", "content": f"List the people of village {n} in JSON."}] for n in range(16)]
    params = [
        SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0.7, seed=seed, structured_outputs=wanted)
        for seed in range(16)
    ]
    outputs = llm.chat(chats, params, use_tqdm=False)
    if any(output.error or len(output.outputs[0].token_ids) != max_tokens for output in outputs):
        raise SystemExit("A stream failed or ended early, so the rounds are not comparable.")


def structured(setup: Setup) -> Rows:
    schemas = {"free": None, "bound": PEOPLE}
    losses = []
    with LLM(setup.model, **QUIET) as llm:
        for schema in schemas.values():
            _list_people(llm, 8, schema)
        for number in range(20):
            order = sorted(schemas, reverse=number % 2 == 0)
            seconds = {name: timed(_list_people, llm, 96, schemas[name])[0] for name in order}
            losses.append(1 - seconds["free"] / seconds["bound"])
    low, middle, high = quantiles(losses)
    result = f"{middle:.1%}; half of the rounds from {low:.1%} to {high:.1%}"
    return {"The speed that a JSON Schema costs 16 streams of 96 tokens; 20 rounds": result}


def _perplexity(llm: LLM) -> float:
    """Over the first 4,096 tokens of Python's language reference, in prompts of 512."""
    text = "\n".join(topics[key] for key in sorted(topics))
    tokens = llm.get_tokenizer().encode(text[:40_000])
    prompts = [tokens[start : start + 512] for start in range(0, 4096, 512)]
    logprobs = []
    for output in llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False):
        scored = zip(output.prompt_token_ids, output.prompt_logprobs or [], strict=True)
        logprobs += [entries[token].logprob for token, entries in scored if entries]
    return math.exp(-fmean(logprobs))


def _rate(llm: LLM, count: int, input_len: int, output_len: int) -> float:
    prompts = [job.prompt for job in random_jobs(count, input_len, output_len)]
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
    seconds, _ = timed(llm.generate, prompts, params, use_tqdm=False)
    return count * max(input_len, output_len) / seconds


def quantised(setup: Setup) -> Rows:
    forms = {"bfloat16": (setup.model, None), "int8": (setup.model, "int8"), "FP8": (setup.model, "fp8")}
    if setup.int4_folder:
        forms["int4"] = (setup.int4_folder, None)
    workloads = [(1, 8, 48), (16, 8, 32), (1, 1024, 1)]
    rates = defaultdict(list)
    rows = {}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(LLM(model, **QUIET, quantization=method, max_num_seqs=16))
            for name, (model, method) in forms.items()
        }
        for _ in range(1 + setup.rounds):  # The first warms up.
            for name, llm in engines.items():
                for workload in workloads:
                    rates[name, workload].append(_rate(llm, *workload))
        for name, llm in engines.items():
            speeds = "; ".join(f"{median(rates[name, workload][1:]):,.0f}" for workload in workloads)
            result = f"{llm._front.info.weight_bytes / 1e6:,.0f} MB; {_perplexity(llm):.2f}; {speeds} tokens/s"
            rows[f"{name}: weights; perplexity; one of (8, 48); 16 of (8, 32); prefill of 1,024"] = result
    return rows
