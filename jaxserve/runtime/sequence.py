"""One choice of a request, as the scheduler sees it: tokens, some of them computed."""

import hashlib
import sys
from array import array
from dataclasses import dataclass, field

from jaxserve.messages import Sampling
from jaxserve.runtime.drafts import Drafter
from jaxserve.runtime.plan import NO_ADAPTER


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
    tokens: list[int]
    """Until it first runs, this and `digests` are shared with the other choices of its request."""
    cache_scope: bytes
    """Sequences share pages only within one scope."""
    prompt_logprobs: int | None = None
    num_scored: int = 0
    """Prompt positions whose logits have been reported."""
    followers: list["Sequence"] = field(default_factory=list)
    """Other choices of the request, held back until they can share this one's prompt pages."""
    digests: list[bytes] = field(default_factory=list)
    last_turn: int = 0
    """When it last had part of a step that its tenant could not have all of."""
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
    num_published_pages: int = 0
    num_dispatched: int = 0
    """Tokens whose keys and values are in the pool, or will be once the steps in flight end."""
    length: int = 0
    """`len(tokens)`, plus those that the steps in flight are sampling."""
    length_when_placed: int = 0
    epoch: int = 0
    """Counts preemptions and removal. A result from an earlier epoch is dropped."""

    @property
    def priority(self) -> int:
        return self.rank[0]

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
    def may_draft(self) -> bool:
        return self.is_streaming and self.may_sample_up_to == sys.maxsize

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and self.num_scored < self.prompt_length - 1

    def digests_up_to(self, num_pages: int, page_size: int) -> list[bytes]:
        """Extend `digests`, each of which names a full page's tokens and everything before them."""
        for page in range(len(self.digests), num_pages):
            tokens = array("i", self.tokens[page * page_size : (page + 1) * page_size])
            self.digests.append(hashlib.sha256((self.digests[-1] if page else self.cache_scope) + tokens).digest())
        return self.digests
