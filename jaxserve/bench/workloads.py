"""The requests that a benchmark sends: made up, or read from a ShareGPT or JSONL file."""

import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxserve.bench.words import as_words
from jaxserve.errors import StartupError, brief
from jaxserve.text.tokenizer import well_formed

USUAL_LENGTH = 128
LETTERS_PER_TOKEN = 4
"""Turns the length of a ShareGPT reply into a number of tokens, alike for every server and tokenizer."""
SHAREGPT_LONGEST = 1024
"""In tokens, for a prompt and for its reply. Longer prompts are skipped, and longer replies are cut."""
_ORDINARY_IDS = range(100, 30_000)  # Every common vocabulary has these, and few of them are special.


@dataclass(frozen=True)
class Job:
    prompt: str | list[Any]
    """Text, token ids, a chat's messages, or texts to embed or rank."""
    output_tokens: int
    later_turns: tuple[str, ...] = ()
    """Each is sent once the one before it is answered, after the conversation so far."""
    model: str | None = None
    """An adapter to ask for."""
    recorded_at: float | None = None
    """Its time in a trace, in seconds."""

    @property
    def has_ids(self) -> bool:
        return isinstance(self.prompt[0], int)

    @property
    def has_messages(self) -> bool:
        return isinstance(self.prompt[0], dict)

    def in_words(self) -> "Job":
        """With random words in place of random ids."""
        return replace(self, prompt=as_words(self.prompt)) if isinstance(self.prompt, list) and self.has_ids else self

    def after(self, reply: str) -> "Job":
        turn, *rest = self.later_turns
        if isinstance(self.prompt, str):
            return replace(self, prompt=f"{self.prompt}{reply}\n{turn}", later_turns=tuple(rest))
        exchange = {"role": "assistant", "content": reply}, {"role": "user", "content": turn}
        return replace(self, prompt=[*self.prompt, *exchange], later_turns=tuple(rest))


def as_messages(prompt: str | list[Any]) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def ordinary_ids(vocab_size: int | None) -> range:
    return range(vocab_size) if vocab_size and vocab_size < _ORDINARY_IDS.stop else _ORDINARY_IDS


def random_jobs(
    count: int,
    input_len: int,
    output_len: int,
    *,
    range_ratio: float = 0.0,
    output_range_ratio: float | None = None,
    prefix_len: int = 0,
    vocab_size: int | None = None,
    seed: int | None = None,
) -> list[Job]:
    """Lengths vary by `range_ratio` either way, and are the same in every run.

    The tokens are new in every run unless `seed` is given, so that no run finds an earlier one's prompts cached.
    """
    lengths, tokens = random.Random(0), random.Random(seed)
    ids = ordinary_ids(vocab_size)
    output_ratio = range_ratio if output_range_ratio is None else output_range_ratio

    def around(length: int, ratio: float) -> int:
        return max(round(length * lengths.uniform(1 - ratio, 1 + ratio)), 1)

    prefix = tokens.choices(ids, k=prefix_len)
    return [
        Job(prefix + tokens.choices(ids, k=around(input_len, range_ratio)), around(output_len, output_ratio))
        for _ in range(count)
    ]


def agent_jobs(
    count: int, *, turns: int, prefix_len: int, turn_len: int, output_len: int, as_chat: bool, seed: int | None = None
) -> list[Job]:
    """Conversations that make `count` requests in all. They share one long system prompt, and grow by short turns."""
    tokens = random.Random(seed)

    def text(length: int) -> str:
        return as_words(tokens.choices(_ORDINARY_IDS, k=length))

    system, jobs = text(prefix_len), []
    for sent in range(0, count, turns):
        first, *later = (text(turn_len) for _ in range(min(turns, count - sent)))
        messages = [{"role": "system", "content": system}, {"role": "user", "content": first}]
        jobs.append(Job(messages if as_chat else f"{system}\n{first}", output_len, tuple(later)))
    return jobs


def first_jobs(path: str, count: int | None, output_len: int | None) -> list[Job]:
    """That many of a file's requests, or all of them."""
    jobs, skipped = read_jobs(path, output_len=output_len, default_output_len=USUAL_LENGTH)
    if skipped:
        print(f"Skipped {skipped:,} conversations that are too long or hold no exchange.", file=sys.stderr)
    if count and count > len(jobs):
        raise StartupError(f"{path} holds {len(jobs):,} requests, and {count:,} were asked for.")
    return jobs[:count]


def read_jobs(path: str, *, output_len: int | None, default_output_len: int) -> tuple[list[Job], int]:
    """A file's requests in order, and how many conversations were skipped. `output_len` overrides their own."""
    jobs, skipped = [], 0
    for place, record in records(path):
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


def read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be read as UTF-8 text: {error}") from None


def records(path: str) -> Iterator[tuple[str, Any]]:
    """Those of a JSON array or of JSON lines, each with its place."""
    text = read_text(path)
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
            prompt = well_formed(prompt) if isinstance(prompt, str) else prompt
            return Job(prompt, _output_len(record) or default_output_len)
        case {"messages": [_, *_] as messages} if all(isinstance(message, dict) for message in messages):
            return Job(list(messages), _output_len(record) or default_output_len)
    raise ValueError(f'expected an object with "prompt", "messages" or "conversations", and found {brief(record)}.')


def _output_len(record: dict[str, Any]) -> int | None:
    length = record.get("output_tokens", record.get("max_tokens"))
    if isinstance(length, float) and length.is_integer():  # As pandas writes a column that has gaps.
        length = int(length)
    if length is not None and (type(length) is not int or length < 1):
        raise ValueError(f"output_tokens must be a positive integer, and is {brief(length)}.")
    return length


def _first_exchange(turns: list[Any]) -> Job | None:
    for first in range(len(turns)):
        match turns[first : first + 2]:
            case [{"from": "human" | "user", "value": str(prompt)}, {"value": str(reply)}] if prompt and reply:
                if len(prompt) > SHAREGPT_LONGEST * LETTERS_PER_TOKEN:
                    return None
                return Job(well_formed(prompt), min(-(-len(reply) // LETTERS_PER_TOKEN), SHAREGPT_LONGEST))
    return None
