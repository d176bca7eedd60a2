"""The requests that a benchmark sends: made up, or read from a ShareGPT or JSONL file."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError, brief
from jaxserve.text.tokenizer import well_formed

LETTERS_PER_TOKEN = 4
"""Turns the length of a ShareGPT reply into a number of tokens, alike for every server and tokenizer."""
SHAREGPT_LONGEST = 1024
"""In tokens, for a prompt and for its reply. Longer prompts are skipped, and longer replies are cut."""
_ORDINARY_IDS = range(100, 30_000)  # Every common vocabulary has these, and few of them are special.


@dataclass(frozen=True)
class Job:
    prompt: str | list[int]
    output_tokens: int


def random_jobs(
    count: int,
    input_len: int,
    output_len: int,
    *,
    range_ratio: float = 0.0,
    prefix_len: int = 0,
    vocab_size: int | None = None,
    seed: int | None = None,
) -> list[Job]:
    """Lengths vary by `range_ratio` either way, and are the same in every run.

    The tokens are new in every run unless `seed` is given, so that no run finds an earlier one's prompts cached.
    """
    lengths, tokens = random.Random(0), random.Random(seed)
    ids = range(vocab_size) if vocab_size and vocab_size < _ORDINARY_IDS.stop else _ORDINARY_IDS

    def around(length: int) -> int:
        return max(round(length * lengths.uniform(1 - range_ratio, 1 + range_ratio)), 1)

    prefix = tokens.choices(ids, k=prefix_len)
    return [Job(prefix + tokens.choices(ids, k=around(input_len)), around(output_len)) for _ in range(count)]


def read_jobs(path: str, *, output_len: int | None, default_output_len: int) -> tuple[list[Job], int]:
    """A file's requests in order, and how many conversations were skipped. `output_len` overrides their own."""
    jobs, skipped = [], 0
    for place, record in _records(path):
        try:
            job = _job(record, default_output_len)
        except ValueError as error:
            raise StartupError(f"{path}, {place}: {error}") from None
        if job is None:
            skipped += 1
        else:
            jobs.append(Job(job.prompt, output_len or job.output_tokens))
    if not jobs:
        raise StartupError(f"{path} holds no usable request ({skipped} conversations were skipped).")
    return jobs, skipped


def _records(path: str) -> Iterator[tuple[str, Any]]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be read as UTF-8 text: {error}") from None
    is_array = text.lstrip().startswith("[")
    # Not splitlines, which also cuts at characters that a JSON string may hold.
    for number, line in enumerate([text] if is_array else text.split("\n")):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            at = number + getattr(error, "lineno", 1)
            raise StartupError(f"{path}, line {at}: not valid JSON ({getattr(error, 'msg', error)}).") from None
        if is_array:
            yield from ((f"entry {index}", record) for index, record in enumerate(value, 1))
        else:
            yield f"line {number + 1}", value


def _job(record: Any, default_output_len: int) -> Job | None:
    match record:
        case {"conversations": [*turns]}:
            return _first_exchange(turns)
        case {"prompt": prompt}:
            is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
            if not prompt or not (is_ids or isinstance(prompt, str)):
                raise ValueError(f"prompt must be text or a list of token ids, and is {brief(prompt)}.")
            length = record.get("output_tokens", record.get("max_tokens"))
            if isinstance(length, float) and length.is_integer():  # As pandas writes a column that has gaps.
                length = int(length)
            if length is not None and (type(length) is not int or length < 1):
                raise ValueError(f"output_tokens must be a positive integer, and is {brief(length)}.")
            return Job(well_formed(prompt) if isinstance(prompt, str) else prompt, length or default_output_len)
    raise ValueError(f'expected an object with "prompt" or "conversations", and found {brief(record)}.')


def _first_exchange(turns: list[Any]) -> Job | None:
    for first in range(len(turns)):
        match turns[first : first + 2]:
            case [{"from": "human" | "user", "value": str(prompt)}, {"value": str(reply)}] if prompt and reply:
                if len(prompt) > SHAREGPT_LONGEST * LETTERS_PER_TOKEN:
                    return None
                return Job(well_formed(prompt), min(-(-len(reply) // LETTERS_PER_TOKEN), SHAREGPT_LONGEST))
    return None
