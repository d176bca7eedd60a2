"""The truth about one request: its prompt, its parameters and its output so far.

The engine's thread writes to it and one caller reads from it, both under `Request.lock`. A slow reader costs
no memory: it finds more at its next `take` or `news`.
"""

import secrets
import threading
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.scores import LOWEST_LOGPROB, Scores
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.protocol.messages import Sampling, TokenScores
from jaxserve.protocol.prompt_parts import Part
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.stops import StopMatcher
from jaxserve.text.tokenizer import Tokenizer

BYTES_PER_TOKEN = 12
"""What a choice keeps of a token: its id, and a reference to its text."""

_shared = lru_cache(1 << 16)(str)


class Mark(NamedTuple):
    """How far a choice has got. Everything before a mark is final."""

    tokens: int = 0
    pieces: int = 0
    letters: int = 0
    is_finished: bool = False


@dataclass(slots=True, eq=False, kw_only=True)
class Choice:
    index: int
    noise_key: int
    detokenizer: Detokenizer | None
    stops: StopMatcher | None
    tokens: array[int] = field(default_factory=lambda: array("i"))
    scores: Scores = field(default_factory=Scores)
    pieces: list[str] = field(default_factory=list)
    """Each token's text, and then whatever was held back at the end. Equal pieces are one object."""
    num_letters: int = 0
    """Those of the pieces that belong to the output, since no stop string can begin in them."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    last_token_at: float = 0.0
    has_run: bool = False
    """Whether a core has begun on it, so that giving it to another repeats work."""

    sequence_id: int | None = None
    """Its name in the current core, while it has one."""
    taken: Mark = field(default_factory=Mark)
    """What the caller has."""
    untaken_text: str = ""
    """The rest of the pieces before that mark."""
    so_far: CompletionOutput | None = None
    """All that `take` has given."""

    @property
    def mark(self) -> Mark:
        return Mark(len(self.tokens), len(self.pieces), self.num_letters, self.finish_reason is not None)

    def take_up_to(self, mark: Mark) -> CompletionOutput:
        before, self.taken = self.taken, mark
        text = self.untaken_text + "".join(self.pieces[before.pieces : mark.pieces])
        num_letters = mark.letters - before.letters
        self.untaken_text = text[num_letters:]
        return CompletionOutput(
            index=self.index,
            text=text[:num_letters],
            token_ids=self.tokens[before.tokens : mark.tokens].tolist(),
            finish_reason=self.finish_reason if mark.is_finished else None,
            stop_reason=self.stop_reason if mark.is_finished else None,
        )


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    id: str
    prompt: str | None
    parts: list[Part]
    prompt_token_ids: list[int]
    """Those of its parts."""
    params: SamplingParams
    sampling: Sampling
    priority: int
    choices: list[Choice]
    tokenizer: Tokenizer | None
    length_penalty: float | None = None
    """If set, its choices are found by a beam search."""
    is_round: bool = False
    """Whether it is one step of such a search, which no caller sees and no metric counts as a request."""
    tenant: str = ""
    call: int | None = None
    """With `tenant`, whose share of a core's slots it counts against."""
    serial: int = field(default_factory=partial(secrets.randbits, 63))
    needs_prefill: bool = False
    """Its prompt is for a prefill replica, which has yet to compute it."""
    arrived_at: float = field(default_factory=time.monotonic)
    first_turn_at: float | None = None
    first_token_at: float | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    mailbox: "Mailbox[Request] | None" = None
    prompt_scores: Scores = field(default_factory=Scores)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int | None = None
    """None until a core first gives the request a turn."""
    embedding: bytes = b""
    """The core's one vector for the prompt, as float32, if the request is for that."""
    may_draft: bool = True
    """False once a step with its drafts has crashed. The output is the same without them."""
    num_finished: int = 0
    changed: set[int] = field(default_factory=set)
    """The choices that have news for the caller, by index."""
    error: Exception | None = None
    is_closed: bool = False
    """Whether the caller has had its last output."""

    @property
    def is_finished(self) -> bool:
        return self.num_finished == len(self.choices)

    @property
    def awaits_prompt_scores(self) -> bool:
        return self.params.prompt_logprobs is not None and len(self.prompt_scores) < len(self.prompt_token_ids) - 1

    @property
    def progress(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def append(self, choice: Choice, token: int, scores: TokenScores | None) -> None:
        """Add a token to a choice, and finish the choice if that ends it."""
        is_stop_token = token in self.sampling.stop_ids
        self.changed.add(choice.index)
        choice.tokens.append(token)
        if scores:
            choice.scores.append(scores)
        if choice.detokenizer and (not is_stop_token or self.params.include_stop_str_in_output):
            self._write(choice, choice.detokenizer.add(token))
        if choice.stops and choice.stops.matched:
            self.finish(choice, "stop")
        elif is_stop_token:
            self.finish(choice, "stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif len(choice.tokens) >= self.sampling.max_tokens:
            self.finish(choice, "length")

    def finish(self, choice: Choice, reason: str, stop_token: int | None = None) -> None:
        stops = choice.stops
        if choice.detokenizer and reason != "error" and not (stops and stops.matched):
            self._write(choice, choice.detokenizer.flush())
        if stops:
            choice.num_letters += len(stops.flush())
        if stops and stops.matched:
            choice.finish_reason, choice.stop_reason = "stop", stops.matched
        else:
            choice.finish_reason, choice.stop_reason = reason, stop_token
        choice.detokenizer = choice.stops = None
        self.changed.add(choice.index)
        self.num_finished += 1

    def news(self) -> Iterator[CompletionOutput]:
        """What each choice has added since the last time, without logprobs. Each is built only as it is read."""
        with self.lock:
            is_early = self.params.output_kind is RequestOutputKind.FINAL_ONLY or self.awaits_prompt_scores
            if is_early and not self.is_finished:
                return iter(())
            choices = [self.choices[index] for index in sorted(self.changed)]
            marks = [choice.mark for choice in choices]
            self.changed.clear()
            self.is_closed = self.is_finished
        return map(Choice.take_up_to, choices, marks)

    def take(self) -> RequestOutput | None:
        """What a Python caller should see next, if there is anything."""
        outputs = list(self.news())
        if not outputs:
            return None
        is_delta = self.params.output_kind is RequestOutputKind.DELTA
        is_first = self.prompt_logprobs is None
        if is_first and self.params.prompt_logprobs is not None:
            self.prompt_logprobs = list(self.logprobs_of_prompt())
        for output in outputs:
            self._add_up(output, is_delta=is_delta)
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=outputs if is_delta else [_copied(self._so_far(choice)) for choice in self.choices],
            finished=self.is_closed,
            prompt_logprobs=self.prompt_logprobs if is_first or not is_delta else None,
            num_cached_tokens=self.num_cached_tokens or 0,
            error=self.error if self.is_closed else None,
        )

    def positions_of(self, output: CompletionOutput) -> range:
        """Those of the tokens in a choice's latest news."""
        end = self.choices[output.index].taken.tokens
        return range(end - len(output.token_ids), end)

    def logprobs_at(self, index: int, positions: range) -> Iterator[tuple[int, dict[int, Logprob]]]:
        """A choice's tokens, each with its logprobs."""
        choice = self.choices[index]
        for position in positions:
            yield choice.tokens[position], self._logprobs(choice.tokens[position], choice.scores[position])

    def logprobs_of_prompt(self) -> Iterator[dict[int, Logprob] | None]:
        yield None
        for position in range(len(self.prompt_scores)):
            yield self._logprobs(self.prompt_token_ids[position + 1], self.prompt_scores[position])

    def _write(self, choice: Choice, text: str) -> None:
        choice.pieces.append(_shared(text))
        if choice.stops:
            text = choice.stops.add(text, may_stop=len(choice.tokens) >= self.sampling.min_tokens)
        choice.num_letters += len(text)

    def _add_up(self, output: CompletionOutput, *, is_delta: bool) -> None:
        """Give a choice's news its logprobs, and add it to what came before."""
        choice = self.choices[output.index]
        total = self._so_far(choice)
        if total.cumulative_logprob is not None:
            positions = self.positions_of(output)
            output.logprobs = [logprobs for _, logprobs in self.logprobs_at(choice.index, positions)]
            for position in positions:
                total.cumulative_logprob += choice.scores[position].logprob
            output.cumulative_logprob = total.cumulative_logprob
        if not is_delta:
            total.text += output.text
            total.token_ids += output.token_ids
            total.finish_reason, total.stop_reason = output.finish_reason, output.stop_reason
            if total.logprobs is not None:
                total.logprobs += output.logprobs or ()

    def _so_far(self, choice: Choice) -> CompletionOutput:
        if choice.so_far is None:
            choice.so_far = CompletionOutput(index=choice.index, text="", token_ids=[])
            if self.params.logprobs is not None:
                choice.so_far.logprobs, choice.so_far.cumulative_logprob = [], 0.0
        return choice.so_far

    def _logprobs(self, token: int, scores: TokenScores) -> dict[int, Logprob]:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            text = self.tokenizer.token_bytes(token).decode(errors="replace") if self.tokenizer else None
            return Logprob(logprob=max(logprob, LOWEST_LOGPROB), rank=rank, decoded_token=text)

        logprobs = {token: entry(token, scores.logprob, scores.rank)}
        for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
            logprobs[other] = entry(other, logprob, rank)
        return logprobs


def _copied(output: CompletionOutput) -> CompletionOutput:
    logprobs = None if output.logprobs is None else output.logprobs[:]
    return replace(output, token_ids=output.token_ids[:], logprobs=logprobs)
