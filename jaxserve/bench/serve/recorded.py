"""Datasets that are read from a file, and sampled as vLLM samples them."""

import csv
import io
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from jaxserve.bench.serve.setting import Setting
from jaxserve.bench.serve.synthetic import for_route
from jaxserve.bench.workloads import SHAREGPT_LONGEST, Job, first_jobs, ordinary_ids, read_jobs, read_text, records
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.text.chat import ChatTemplate
from jaxserve.text.tokenizer import well_formed

_SHAREGPT_SHORTEST = 4


def in_order(setting: Setting) -> list[Job]:
    given = setting.given
    return first_jobs(setting.path, given.get("num_prompts"), given.get("output_len"))


def _sample(setting: Setting, jobs: Iterable[Job]) -> list[Job]:
    """A file that is too short is drawn from again, and a server may then find the repeats in its cache."""
    count = setting.count or None
    taken = list(islice(jobs, count))
    if not taken:
        raise StartupError(f"{setting.path} holds no usable request for this dataset.")
    if setting.given.get("no_oversample") or not count:
        return taken
    return taken + random.Random(setting.seed or 0).choices(taken, k=count - len(taken))


def sharegpt(setting: Setting) -> list[Job]:
    output_len = setting.given.get("output_len", "sharegpt_output_len")
    exchanges = []
    for place, record in records(setting.path):
        match record:
            case {"image": str()} | {"video": str()}:
                advice = 'Write its requests as lines with "messages", and pass --dataset-name custom.'
                raise StartupError(f"{setting.path}, {place}: pictures and video are not read from ShareGPT. {advice}")
            case {"conversations": [{"value": str(prompt)}, {"value": str(reply)}, *_]}:
                exchanges.append((prompt, reply))

    def usable() -> Iterator[Job]:
        for prompt, reply in setting.shuffled(exchanges):
            prompt_len, length = setting.count_tokens(prompt), output_len or setting.count_tokens(reply)
            is_too_short = prompt_len < _SHAREGPT_SHORTEST or (length < _SHAREGPT_SHORTEST and not output_len)
            if not is_too_short and prompt_len <= SHAREGPT_LONGEST and prompt_len + length <= 2 * SHAREGPT_LONGEST:
                yield Job(well_formed(prompt), length)

    return _sample(setting, usable())


def custom(setting: Setting) -> list[Job]:
    output_len = setting.given.get("output_len", "custom_output_len", default=256)
    jobs, _ = read_jobs(setting.path, output_len=None if output_len == -1 else output_len, default_output_len=0)
    if not all(job.output_tokens for job in jobs):
        raise StartupError(f'--custom-output-len -1 needs "output_tokens" on every line of {setting.path}.')
    return _as_chats(setting, jobs)


def spec_bench(setting: Setting) -> list[Job]:
    output_len = setting.given.get("output_len", "spec_bench_output_len", default=256)
    questions = _first_turns(setting.path, setting.given.get("spec_bench_category"))
    return _as_chats(setting, [Job(question, output_len) for question in questions])


def speed_bench(setting: Setting) -> list[Job]:
    given = setting.given
    output_len = given.get("output_len", "speed_bench_output_len", default=4096)
    path = Path(setting.path, f"{given.get('speed_bench_dataset_subset', default='qualitative')}.jsonl")
    questions = _first_turns(str(path), given.get("speed_bench_category"))
    return _as_chats(setting, [Job(question, output_len) for question in questions])


def _first_turns(path: str, category: str | None) -> Iterator[str]:
    for place, record in records(path):
        match record:
            case {"turns": [str(question), *_]} | {"messages": [{"content": str(question)}, *_]} if question:
                if category in (None, record.get("category")):
                    yield well_formed(question)
            case _:
                raise StartupError(f'{path}, {place}: expected "turns" or "messages", and found {brief(record)}.')


def _as_chats(setting: Setting, jobs: list[Job]) -> list[Job]:
    """For completions, each text is put in the model's chat template here."""
    jobs = _sample(setting, setting.shuffled(jobs))
    is_text = any(isinstance(job.prompt, str) for job in jobs)
    if not (is_text and setting.route.takes_ids) or setting.given.get("skip_chat_template") or not setting.tokenizer:
        return jobs
    if not setting.tokenizer.chat_template:
        raise StartupError("The model has no chat template. Pass --skip-chat-template.")
    template = ChatTemplate(setting.tokenizer.chat_template, setting.tokenizer.special_tokens)
    variables = setting.given.get("chat_template_kwargs")

    def rendered(text: str) -> str:
        return template.render([{"role": "user", "content": text}], variables=variables)

    try:
        return [replace(job, prompt=rendered(job.prompt)) if isinstance(job.prompt, str) else job for job in jobs]
    except InvalidRequestError as error:
        raise StartupError(f"{error} Pass --skip-chat-template to send the prompts as they are.") from None


def burstgpt(setting: Setting) -> list[Job]:
    """Random tokens, in the lengths of the trace's answered GPT-4 requests."""
    rows, lengths = csv.DictReader(io.StringIO(read_text(setting.path))), []
    try:
        for row in rows:
            if row["Model"] == "GPT-4":
                lengths.append((int(row["Request tokens"]), int(row["Response tokens"])))
    except (KeyError, ValueError, TypeError, csv.Error):
        problem = "expected the columns Model, Request tokens and Response tokens, with commas between them"
        raise StartupError(f"{setting.path}, line {rows.line_num}: {problem}.") from None
    tokens, ids = random.Random(setting.seed), ordinary_ids(setting.vocab_size)
    answered = setting.shuffled([pair for pair in lengths if min(pair) > 0])
    jobs = (Job(tokens.choices(ids, k=input_len), output_len) for input_len, output_len in answered)
    return for_route(setting, _sample(setting, jobs))


def timed_trace(setting: Setting) -> list[Job]:
    """Each hash stands for a run of random tokens, so requests share prefixes as the trace's did."""
    given, ids = setting.given, ordinary_ids(setting.vocab_size)
    labels = {
        name: given.get(f"timed_trace_label_{name}", default=name)
        for name in ("timestamp", "input_length", "output_length", "hash_ids")
    }
    chunk_len = given.get("timed_trace_chunk_hash_size", default=16)
    multiplier = given.get("timed_trace_sec_multiplier", default=1)
    tokens = random.Random(setting.seed)
    chunks: dict[str, list[int]] = {}

    def job_of(record: Any) -> Job:
        input_len, output_len = int(record[labels["input_length"]]), int(record[labels["output_length"]])
        seconds = multiplier * float(record[labels["timestamp"]])
        if min(input_len, output_len) < 1 or not math.isfinite(seconds):
            raise ValueError
        prompt = []
        for name in map(str, record.get(labels["hash_ids"]) or ()):
            if name not in chunks:
                chunks[name] = tokens.choices(ids, k=chunk_len)
            prompt += chunks[name]
        prompt += tokens.choices(ids, k=input_len - len(prompt))
        return Job(prompt[:input_len], output_len, recorded_at=seconds)

    jobs = []
    for place, record in islice(records(setting.path), setting.count or None):
        try:
            jobs.append(job_of(record))
        except (LookupError, ValueError, TypeError, OverflowError):
            wanted = f"a {labels['timestamp']}, and a positive {labels['input_length']} and {labels['output_length']}"
            raise StartupError(f"{setting.path}, {place}: expected {wanted}, and found {brief(record)}.") from None
    return for_route(setting, jobs)
