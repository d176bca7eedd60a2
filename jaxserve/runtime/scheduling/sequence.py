"""One choice of a request, as the scheduler sees it: tokens, some of them computed."""

import hashlib
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxserve.protocol.messages import Add, Sampling
from jaxserve.protocol.prompt_parts import keys_of, token_ids_of
from jaxserve.runtime.drafting.drafts import Drafter
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import NO_ADAPTER, SlotLoad
from jaxserve.runtime.scheduling.prompt_pictures import PromptPictures


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    id: int
    rank: tuple[int, int]
    """Priority, then arrival. Lower goes first."""
    tenant: str = ""
    call: int | None = None
    sampling: Sampling
    noise_key: int
    prompt_length: int
    prompt_keys: list[int]
    pictures: PromptPictures | None = None
    tokens: list[int]
    """Until it first runs, this and `digests` are shared with the other choices of its request."""
    cache_scope: bytes
    """Sequences share pages only within one scope."""
    reads_store: bool = True
    skips_cache: bool = False
    """It met NaN after reading what others had computed, and is to compute everything itself."""
    prompt_logprobs: int | None = None
    num_scored: int = 0
    """Prompt positions whose logits have been reported."""
    followers: list["Sequence"] = field(default_factory=list)
    """Other choices of the request, held back until they can share this one's prompt pages."""
    digests: list[bytes] = field(default_factory=list)
    last_turn: int = 0
    """When it last had part of a step that its tenant could not have all of."""
    last_tower_turn: int = 0
    """When the tower last began on one of its pictures."""
    may_sample_up_to: int = sys.maxsize
    """While it has more tokens than this, it waits for its grammar's mask, and its last token is not computed."""
    drafter: Drafter | None = None

    # What a preemption takes away.
    slot: int = -1
    adapter_slot: int = NO_ADAPTER
    tables: list[list[int]] = field(default_factory=list)
    """Its pages, by table and position. Empty unless it is running."""
    first_pages: list[int] = field(default_factory=list)
    """In each table, earlier entries are no longer held."""
    capacity: int = 0
    """Tokens for which every table has a page."""
    marks: list[int] = field(default_factory=list)
    """Positions at which recurrent state is worth a snapshot."""
    num_cached_pages: int = 0
    num_published_pages: int = 0
    num_dispatched: int = 0
    """Tokens whose keys and values are in the pool, or will be once the steps in flight end.

    Drafts in flight count as kept. For a recurrent model, their whole step counts as lost.
    """
    length: int = 0
    """`len(tokens)`, plus those that the steps in flight are sampling, if all their drafts are kept."""
    length_when_placed: int = 0
    epoch: int = 0
    """Counts preemptions and removal. A result from an earlier epoch is dropped."""

    @property
    def priority(self) -> int:
        return self.rank[0]

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def held_pages(self) -> list[int]:
        """In order of position, whichever table they are in."""
        held = [(table, range(first, len(table))) for table, first in zip(self.tables, self.first_pages, strict=True)]
        longest = max(map(len, self.tables), default=0)
        return [table[place] for place in range(longest) for table, places in held if place in places]

    @property
    def backlog(self) -> int:
        """The tokens to compute before it can sample again; none if its last token is on its way."""
        if self.length - self.prompt_length >= self.sampling.max_tokens > 0:
            return 0
        awaits_mask = self.length > self.may_sample_up_to
        return self.length - self.num_dispatched - awaits_mask

    @property
    def is_streaming(self) -> bool:
        """Whether it has caught up since it got its slot."""
        return self.length > self.length_when_placed

    @property
    def has_slow_masks(self) -> bool:
        return self.may_sample_up_to != sys.maxsize

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and self.num_scored < self.prompt_length - 1

    def take_slot(self, slot: int, snapshot: int | None) -> SlotLoad:
        """Once it has its pages. Returns what the device must put into the slot."""
        self.slot = slot
        self.length_when_placed = self.length
        if not self.epoch:
            self.tokens = self.tokens[:]
            self.digests = self.digests[:]
        return SlotLoad(
            slot=slot,
            cached_pages=[table[: self.num_cached_pages] for table in self.tables],
            snapshot=snapshot,
            adapter_slot=self.adapter_slot,
            rope_shift=self.pictures.last_rope_shift if self.pictures else 0,
            sampling=self.sampling,
            noise_key=self.noise_key,
            prompt_length=self.prompt_length,
            tokens=self.tokens[:] if self.sampling.adjusts_logits else [],
        )

    def guess(self, pending: list[int], room: int, least_chance: float) -> list[int]:
        """Up to `room` drafts, if it may have any."""
        most = min(room, self.prompt_length + self.sampling.max_tokens - self.length - 1)
        if not self.drafter or not self.is_streaming or self.has_slow_masks or most <= 0:
            return []
        return self.drafter.guess(self.tokens, pending=pending, most=most, least_chance=least_chance)

    def digests_up_to(self, num_pages: int, page_size: int) -> list[bytes]:
        """Extend `digests`, each of which names a full page's tokens and everything before them."""
        for page in range(len(self.digests), num_pages):
            start, end = page * page_size, (page + 1) * page_size
            keys = self.prompt_keys[start:end] + self.tokens[max(start, self.prompt_length) : end]
            before = self.digests[-1] if page else self.cache_scope
            self.digests.append(hashlib.sha256(before + array("q", keys)).digest())
        return self.digests


def sequences_of(request: Add, limits: Limits, arrivals: Iterator[int]) -> Iterator[Sequence]:
    sampling = request.sampling
    prompt = token_ids_of(request.prompt)
    prompt_keys = keys_of(request.prompt)
    pictures = PromptPictures.of(request.prompt, limits.tower)
    prompt_digests: list[bytes] = []
    for state in request.sequences:
        yield Sequence(
            id=state.id,
            rank=(request.priority, next(arrivals)),
            tenant=request.tenant,
            call=request.call,
            sampling=sampling,
            noise_key=state.noise_key,
            prompt_length=len(prompt),
            prompt_keys=prompt_keys,
            pictures=pictures,
            tokens=prompt + state.output if state.output else prompt,
            digests=[] if state.output else prompt_digests,
            # Without prefix caching, pages are still shared among the choices of one request, and with its replays.
            cache_scope=sampling.cache_scope + (b"" if limits.prefix_caching else b"%d" % request.serial),
            reads_store=request.reads_store,
            prompt_logprobs=state.prompt_logprobs,
            drafter=limits.speculation.new_drafter() if limits.speculation and sampling.may_draft else None,
        )
