"""The static sizes within which the scheduler works."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from jaxserve.runtime.drafting.drafts import Speculation
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.tower_work import TowerLimits


@dataclass(frozen=True, kw_only=True)
class Limits:
    num_pages: int
    page_size: int
    num_slots: int
    token_buckets: Ladder
    row_buckets: Ladder
    tolerated_padding: int
    """Padding that costs less than the extra step which cutting a prompt short would take."""
    tokens_per_weight_read: int = 0
    """Any step takes as long as this many tokens more than it has."""
    prefix_caching: bool = True
    keys_per_token: float = math.inf
    """Attending to this many keys takes as long as the rest of a token's work."""
    windows: tuple[int | None, ...] = (None,)
    """One for each of a sequence's page tables: how many tokens its layers see, if not all."""
    num_snapshots: int = 0
    """Copies of recurrent state that the prefix cache may keep. 0 for a model that has no such state."""
    has_store: bool = False
    num_adapter_slots: int = 0
    speculation: Speculation | None = None
    whole_input_tokens: int | None = None
    """Set for a model without a cache: a step takes whole inputs of up to this many tokens, or a longer one alone."""
    tower: TowerLimits | None = None
    usual_step_tokens: int | None = None
    """Set if the largest bucket is only for a picture that cannot be cut."""

    @property
    def step_tokens(self) -> int:
        return self.whole_input_tokens or self.usual_step_tokens or self.token_buckets.sizes[-1]

    def pages_for(self, length: int) -> int:
        """The most pages that a sequence holds on its way to `length` tokens."""
        pages = -(-length // self.page_size)
        # Beside its window, a sequence holds the tokens of the step in flight and of the one being planned.
        ahead = 2 * self.token_buckets.sizes[-1]
        return sum(
            min(pages, -(-(window - 1 + ahead) // self.page_size) + 1) if window else pages for window in self.windows
        )

    def longest_sequence(self, up_to: int) -> int:
        """The most tokens that one sequence can reach, alone in the pool."""
        return bisect_right(range(1, up_to + 1), self.num_pages, key=self.pages_for)
