"""The front's part in structured output: it refuses any grammar that the core could not start on."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from jaxserve.engine.admission import grammar_worker
from jaxserve.engine.admission.workers import WorkerDiedError, Workers
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.protocol.messages import Vocabulary
from jaxserve.sampling_params import MAX_GRAMMAR_LENGTH
from jaxserve.text.formats.schemas import property_schema
from jaxserve.text.grammars.compiler import SPECIAL_MARK
from jaxserve.text.grammars.constraints import json_rule, refusal
from jaxserve.text.grammars.json_schemas import Schema, enforceable
from jaxserve.text.tokenizer import well_formed

_LONGEST_LARK = 2 * MAX_GRAMMAR_LENGTH
"""A constraint grows when it is written as Lark, and again in a frame."""
_WORKERS = 2
_MOST_FIELDS_TRIED = 256


class UnusableSchemaError(InvalidRequestError):
    """A JSON Schema within a grammar does not compile."""


def vocabulary_of(spellings: list[bytes], vocab_size: int, eos_ids: frozenset[int]) -> Vocabulary:
    """A model's vocabulary may be longer or shorter than its tokenizer's."""
    tokens = (spellings + [b""] * (vocab_size - len(spellings)))[:vocab_size]
    tokens = [spelling or SPECIAL_MARK + b"<[%d]>" % token for token, spelling in enumerate(tokens)]
    return Vocabulary(spellings=tokens, eos_ids=eos_ids)


class GrammarChecker:
    """Safe to use from many threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        greeting = partial(msgspec.msgpack.encode, vocabulary)
        self._workers = Workers(
            grammar_worker.__name__, "checks grammars", grammar_worker.DEATHS, count=_WORKERS, greeting=greeting
        )
        self.problem_with: Callable[[str], str] = lru_cache(64)(self._ask_a_worker)
        """Empty for a grammar that compiles. A process that can afford to die may put its own trial here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarChecker, (self.vocabulary,)

    def check(self, lark: str) -> None:
        if len(lark) > _LONGEST_LARK:
            raise refusal(f"This grammar comes to {len(lark):,} characters, and the limit is {_LONGEST_LARK:,}.")
        if problem := "it holds a lone surrogate" if well_formed(lark) != lark else self.problem_with(lark):
            kind = UnusableSchemaError if "JSON schema" in problem else InvalidRequestError
            raise kind(f"This constraint on the output cannot be enforced: {problem}", "structured_outputs")

    def check_schema(self, schema: Schema, *, is_strict: bool) -> None:
        schema = enforceable(schema, is_strict=is_strict)
        try:
            self.check(f"start: {json_rule(schema)}\n")
        except UnusableSchemaError as error:
            properties = schema.get("properties")
            for name in list(properties)[:_MOST_FIELDS_TRIED] if isinstance(properties, dict) else ():
                alone = property_schema(schema, name)
                if isinstance(alone, dict) and (problem := self.problem_with(f"start: {json_rule(alone)}\n")):
                    raise refusal(f"The field {brief(name)} cannot be enforced: {problem}") from error
            raise

    def close(self) -> None:
        self._workers.close()

    def _ask_a_worker(self, lark: str) -> str:
        try:
            return self._workers.ask(lark.encode()).decode()
        except WorkerDiedError as death:
            return grammar_worker.DEATHS[death.status]
