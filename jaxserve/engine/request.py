"""The truth about one request: its prompt, its parameters and its output so far.

The engine's thread writes to it and one caller reads from it, both under `Request.lock`. A slow reader costs
no memory: it finds more at its next `take`.
"""

import threading
import time
from dataclasses import dataclass, field

from jaxserve.engine.mailbox import Mailbox
from jaxserve.messages import Sampling, TokenScores
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.stops import StopMatcher
from jaxserve.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0


@dataclass(slots=True, eq=False, kw_only=True)
class Choice:
    index: int
    noise_key: int
    detokenizer: Detokenizer | None
    stops: StopMatcher | None
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScores] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    last_token_at: float = 0.0

    sequence_id: int | None = None
    """Its name in the current core, while it has one."""
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    taken: tuple[int, int, bool] = (0, 0, False)
    """The tokens and characters that the caller has, and whether it knows of the end."""


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    sampling: Sampling
    priority: int
    choices: list[Choice]
    tokenizer: Tokenizer | None
    arrived_at: float = field(default_factory=time.monotonic)
    first_turn_at: float | None = None
    first_token_at: float | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    mailbox: "Mailbox[Request] | None" = None
    prompt_scores: list[TokenScores] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int | None = None
    """None until a core first gives the request a turn."""
    embedding: bytes = b""
    """The last token's hidden state, as float32, if the request is for that."""
    may_draft: bool = True
    """False once a step with its drafts has crashed. The output is the same without them."""
    num_finished: int = 0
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
        params, is_stop_token = self.params, token in self.sampling.stop_ids
        choice.tokens.append(token)
        if scores:
            choice.scores.append(scores)
        if choice.detokenizer and (not is_stop_token or params.include_stop_str_in_output):
            self._write(choice, choice.detokenizer.add(token))
        if choice.stops and choice.stops.matched:
            self.finish(choice, "stop")
        elif is_stop_token:
            self.finish(choice, "stop", token if token in (params.stop_token_ids or ()) else None)
        elif len(choice.tokens) >= self.sampling.max_tokens:
            self.finish(choice, "length")

    def finish(self, choice: Choice, reason: str, stop_token: int | None = None) -> None:
        stops = choice.stops
        if choice.detokenizer and reason != "error" and not (stops and stops.matched):
            self._write(choice, choice.detokenizer.flush())
        if stops:
            choice.text += stops.flush()
        choice.finish_reason, choice.stop_reason = (
            ("stop", stops.matched) if stops and stops.matched else (reason, stop_token)
        )
        self.num_finished += 1

    def take(self) -> RequestOutput | None:
        """What the caller should see next, if there is anything."""
        kind = self.params.output_kind
        with self.lock:
            is_finished = self.is_finished
            if self.is_closed or (
                not is_finished and (kind is RequestOutputKind.FINAL_ONLY or self.awaits_prompt_scores)
            ):
                return None
            marks = [(len(c.tokens), len(c.text), c.finish_reason is not None) for c in self.choices]
        # Everything up to the marks is final, so the rest needs no lock.
        changed = [mark != choice.taken for choice, mark in zip(self.choices, marks, strict=True)]
        if not any(changed):
            return None
        is_delta, is_first = kind is RequestOutputKind.DELTA, self.prompt_logprobs is None
        if is_first and self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None, *map(self._logprobs, self.prompt_token_ids[1:], self.prompt_scores)]
        self.is_closed = is_finished
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=[
                self._take_choice(choice, mark, is_delta)
                for choice, mark, has_changed in zip(self.choices, marks, changed, strict=True)
                if has_changed or not is_delta
            ],
            finished=is_finished,
            prompt_logprobs=self.prompt_logprobs if is_first or not is_delta else None,
            num_cached_tokens=self.num_cached_tokens or 0,
            error=self.error if is_finished else None,
        )

    def _write(self, choice: Choice, text: str) -> None:
        if choice.stops:
            text = choice.stops.add(text, may_stop=len(choice.tokens) >= self.sampling.min_tokens)
        choice.text += text

    def _take_choice(self, choice: Choice, mark: tuple[int, int, bool], is_delta: bool) -> CompletionOutput:
        first_token, first_letter, _ = choice.taken if is_delta else (0, 0, False)
        num_tokens, num_letters, is_finished = choice.taken = mark
        output = CompletionOutput(
            index=choice.index,
            text=choice.text[first_letter:num_letters],
            token_ids=choice.tokens[first_token:num_tokens],
            finish_reason=choice.finish_reason if is_finished else None,
            stop_reason=choice.stop_reason if is_finished else None,
        )
        if self.params.logprobs is not None:
            for place in range(len(choice.logprobs), num_tokens):
                choice.logprobs.append(self._logprobs(choice.tokens[place], choice.scores[place]))
                choice.cumulative_logprob += choice.scores[place].logprob
            output.logprobs, output.cumulative_logprob = choice.logprobs[first_token:], choice.cumulative_logprob
        return output

    def _logprobs(self, token: int, scores: TokenScores) -> dict[int, Logprob]:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            text = self.tokenizer.token_bytes(token).decode(errors="replace") if self.tokenizer else None
            return Logprob(logprob=max(logprob, LOWEST_LOGPROB), rank=rank, decoded_token=text)

        logprobs = {token: entry(token, scores.logprob, scores.rank)}
        for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
            logprobs[other] = entry(other, logprob, rank)
        return logprobs
