"""A replica's live requests, and what its current core knows of each. Only the engine's thread touches it."""

import hashlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count

from msgspec.structs import replace

from jaxserve.engine.requests.accounting import count_ended_request
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Choice, Request
from jaxserve.engine.stats import Stats
from jaxserve.errors import RequestFailedError, brief
from jaxserve.protocol.messages import Abort, Add, Sampling, SequenceState, StepFinished, ToCore
from jaxserve.sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, stats: Stats, *, send: Callable[[ToCore], None], on_finished: Callable[[Request], None], counts_hits: bool
    ) -> None:
        self.requests: dict[Request, None] = {}  # In order of arrival.
        self.num_unfinished = 0
        """Choices, whether or not the core knows of them."""
        self._stats, self._send, self._on_finished, self._counts_hits = stats, send, on_finished, counts_hits
        self._sequences: dict[int, tuple[Request, Choice, int]] = {}
        """What the core is working on, with the number of tokens at which it will stop."""
        self._ids = count()
        self.short_context: int | None = None
        self.reads_store = True
        self._prefills: set[int] = set()
        """The sequences that stand only for their request's prompt."""

    @property
    def core_has_work(self) -> bool:
        return bool(self._sequences)

    def owners(self, sequence_ids: Iterable[int] | None = None) -> list[Request | None]:
        """The requests behind some or all of the core's sequences. None stands for those that have ended."""
        entries = map(self._sequences.get, self._sequences if sequence_ids is None else sequence_ids)
        return list(dict.fromkeys(entry[0] if entry else None for entry in entries))

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Those of the requests that have had a turn, and of those that have not. Safe to call from any thread."""
        started, waiting = set[str](), set[str]()
        for request in self.requests.copy():
            if adapter := request.sampling.adapter:
                (waiting if request.num_cached_tokens is None else started).add(adapter.name)
        return started, waiting

    def open(self, request: Request) -> None:
        self.requests[request] = None
        self.num_unfinished += len(request.choices) - request.num_finished

    def give_up(self, request: Request) -> None:
        """Undo `open`, and take the request off the core, so that it can be opened again here or elsewhere."""
        choices = [(request, choice) for choice in request.choices if choice.finish_reason is None]
        self._withdraw(choices, {})
        del self.requests[request]
        self.num_unfinished -= len(choices)

    def submit(self, request: Request, *, more_tokens: int | None = None) -> None:
        """Hand a request to the core, from wherever it has got to. With `more_tokens`, it pauses after that many."""
        choices = [choice for choice in request.choices if choice.finish_reason is None]
        limit = request.sampling.max_tokens
        if more_tokens is not None:
            limit = min(limit, max((len(choice.tokens) for choice in choices), default=0) + more_tokens)
        self._give_to_core(request, choices, limit)
        if any(choice.has_run for choice in request.choices):
            self._stats.replayed_tokens += len(request.prompt_token_ids) + sum(len(c.tokens) for c in choices)

    def submit_prompt(self, request: Request) -> None:
        """Have the core compute a request's prompt and no more. `record` returns the request once it has."""
        choice = request.choices[0]
        self._give_to_core(request, [choice], 0)
        if choice.sequence_id is not None:
            self._prefills.add(choice.sequence_id)

    def _give_to_core(self, request: Request, choices: list[Choice], limit: int) -> None:
        """Under LongRoPE, a sequence ends in the core where it outgrows the short context, and is given to it again."""
        sampling = replace(request.sampling, max_tokens=limit, may_draft=request.may_draft)
        if not limit:
            sampling = replace(sampling, grammar=None)
        while_short = self._tokens_while_short(request)
        short = [choice for choice in choices if len(choice.tokens) < while_short]
        long = [choice for choice in choices if len(choice.tokens) >= while_short]
        try:
            if short:
                self._add(request, short, replace(sampling, max_tokens=min(limit, while_short)), limit)
            if long:  # Its keys differ from those that the same tokens had, and so must its pages' names.
                scope = hashlib.sha256(b"long" + sampling.cache_scope).digest()
                self._add(request, long, replace(sampling, is_long=True, cache_scope=scope), limit)
        except Exception as error:
            self._fail_on(request, error)

    def _tokens_while_short(self, request: Request) -> int:
        return (self.short_context or sys.maxsize) + 1 - len(request.prompt_token_ids)

    def _add(self, request: Request, choices: list[Choice], sampling: Sampling, limit: int) -> None:
        states, scoring = [], request.params.prompt_logprobs if request.awaits_prompt_scores else None
        for choice in choices:
            choice.sequence_id = next(self._ids)
            self._sequences[choice.sequence_id] = request, choice, limit
            states.append(
                SequenceState(
                    id=choice.sequence_id,
                    noise_key=choice.noise_key,
                    output=choice.tokens.tolist(),
                    prompt_logprobs=scoring,
                )
            )
            scoring = None
        self._send(
            Add(
                prompt=request.parts,
                sampling=sampling,
                sequences=states,
                priority=request.priority,
                tenant=request.tenant,
                call=request.call,
                serial=request.serial,
                reads_store=self.reads_store,
            )
        )

    def forget_core(self) -> None:
        for _, choice, _ in self._sequences.values():
            choice.sequence_id = None
        self._sequences.clear()
        self._prefills.clear()

    def record(self, step: StepFinished, began_at: float) -> list[Request]:
        """Take in a step's result, but for sequences that have ended here. Returns those with their prompts done."""
        now, sequences = time.monotonic(), self._sequences
        for sequence_id, queried, found in step.admitted:
            if entry := sequences.get(sequence_id):
                self._count_admission(entry[0], entry[1], queried, found, began_at)
        for sequence_id, position, scores in step.prompt_scores:
            if entry := sequences.get(sequence_id):  # A replay scores again what is already here.
                with entry[0].lock:
                    for new in scores[len(entry[0].prompt_scores) + 1 - position :]:
                        entry[0].prompt_scores.append(new)
        news: dict[Request, None] = {}
        previous_tokens_at, ended, outgrown = [], [], []
        for place, (sequence_id, token) in enumerate(zip(step.ids, step.tokens, strict=True)):
            if not (entry := sequences.get(sequence_id)):
                continue
            request, choice, limit = entry
            if choice.finish_reason:  # A stop string ended it at an earlier token of this step.
                continue
            try:
                with request.lock:
                    request.append(choice, token, step.scores.get(place))
            except Exception as error:
                self._fail_on(request, error)
                continue
            if choice.last_token_at:
                previous_tokens_at.append(choice.last_token_at)
            else:
                request.first_token_at = request.first_token_at or now
                self._stats.time_to_first_token.observe(now - request.arrived_at)
            choice.last_token_at = now
            self._stats.generation_tokens += 1
            if request.params.output_kind is not RequestOutputKind.FINAL_ONLY:
                news[request] = None
            if choice.finish_reason or len(choice.tokens) >= limit:
                ended.append(entry)
            elif self.short_context and len(choice.tokens) == self._tokens_while_short(request):
                outgrown.append(entry)
        for sequence_id, vector in step.embeddings.items():
            if entry := sequences.get(sequence_id):
                entry[0].embedding = vector
        prefilled = []
        for entry in filter(None, map(sequences.get, step.prefilled)):
            request, choice, _ = entry
            if choice.sequence_id in self._prefills:
                choice.has_run = False
                prefilled.append(request)
            else:
                with request.lock:
                    request.finish(choice, "length")
            ended.append(entry)
        for previous, times in Counter(previous_tokens_at).items():
            self._stats.inter_token_latency.observe(now - previous, times)
        self._withdraw([(request, choice) for request, choice, _ in ended], news)
        for request, choice, limit in outgrown:
            if choice.finish_reason is None:
                self._withdraw([(request, choice)], {})
                self._give_to_core(request, [choice], limit)
        return prefilled

    def abort(self, request: Request) -> None:
        self._end(request, "abort")

    def fail(self, request: Request, error: Exception) -> None:
        if request in self.requests:
            request.error = error
            self._stats.failed_requests += 1
            self._end(request, "error")

    def fail_sequence(self, sequence_id: int, reason: str) -> None:
        if entry := self._sequences.get(sequence_id):
            logger.warning("Request %s failed: %s", brief(entry[0].id), reason)
            self.fail(entry[0], RequestFailedError(f"This request failed: {reason}"))

    def _fail_on(self, request: Request, error: Exception) -> None:
        logger.error("Request %s failed.", brief(request.id), exc_info=error)
        self.fail(request, RequestFailedError(f"This request failed: {type(error).__name__}: {error}"))

    def _end(self, request: Request, reason: str) -> None:
        if request in self.requests:
            choices = [choice for choice in request.choices if choice.finish_reason is None]
            with request.lock:
                for choice in choices:
                    request.finish(choice, reason)
            self._withdraw([(request, choice) for choice in choices], {})

    def _withdraw(self, choices: list[tuple[Request, Choice]], news: dict[Request, None]) -> None:
        """Take finished or paused choices off the core, close the requests that are complete, and tell callers."""
        ids = []
        for request, choice in choices:
            if choice.sequence_id is not None:
                ids.append(choice.sequence_id)
                del self._sequences[choice.sequence_id]
                self._prefills.discard(choice.sequence_id)
                choice.sequence_id = None
            if choice.finish_reason:
                self.num_unfinished -= 1
                self._stats.finished[choice.finish_reason] += not request.is_round
            if request.is_finished and request in self.requests:
                del self.requests[request]
                news[request] = None
                if not request.is_round:
                    count_ended_request(self._stats, request)
                self._on_finished(request)
        if ids:
            self._send(Abort(ids=ids))  # Harmless for those that the core has ended itself.
        Mailbox.post_all([(mailbox, request) for request in news if (mailbox := request.mailbox)])

    def _count_admission(self, request: Request, choice: Choice, queried: int, found: int, turn_at: float) -> None:
        if choice.has_run:
            self._stats.recomputed_tokens += queried - found
        choice.has_run = True
        if request.num_cached_tokens is None:
            request.num_cached_tokens = found
            request.first_turn_at = max(turn_at, request.arrived_at)
            self._stats.prompt_tokens += queried
            self._stats.cached_prompt_tokens += found
            self._stats.uncached_prompt_tokens += queried - found
            self._stats.queue_time.observe(request.first_turn_at - request.arrived_at)
            if self._counts_hits:
                self._stats.prefix_cache_queries += queried
                self._stats.prefix_cache_hits += found
