"""The sizes that programs are compiled for, and where a step's arrays lie in their one buffer."""

from dataclasses import dataclass
from itertools import accumulate

from jaxserve.runtime.execution.sampler import Variant
from jaxserve.runtime.scheduling.limits import Limits

ROPE_SHIFTS = "time_shifts", "row_shifts", "column_shifts"


@dataclass(frozen=True, kw_only=True)
class Shapes:
    limits: Limits
    max_model_len: int
    max_alternatives: int
    sampler_variants: tuple[Variant, ...]
    has_two_ropes: bool = False
    hidden_cells: int = 0
    """Hidden states that are kept for an MTP head."""
    is_draft: bool = False
    """A drafting model has no use for penalties."""
    position_offset: int = 0
    """An MTP head takes each token this many positions before its own."""

    @property
    def table_width(self) -> int:
        return -(-self.max_model_len // self.limits.page_size)

    @property
    def hidden_ring(self) -> int:
        """Each slot's share of `hidden_cells`. The rest last for one step."""
        return max(self.hidden_cells - self.limits.token_buckets.sizes[-1], 0) // self.limits.num_slots

    @property
    def has_replays(self) -> bool:
        return bool(self.limits.speculation and self.limits.num_snapshots)

    @property
    def token_padding(self) -> dict[str, int]:
        """What fills the fields that have one entry a token."""
        return {
            **dict.fromkeys(("token_ids", "positions", "token_adapters", "token_is_long", *ROPE_SHIFTS), 0),
            "token_cells": -1,
            **dict.fromkeys(("hidden_sources", "hidden_targets"), self.hidden_cells),
            "token_slots": self.limits.num_slots,
        }

    def batch_fields(self, bucket: int) -> dict[str, slice]:
        """Where each array lies in the one buffer that carries a step's batch to the devices."""
        sequences, rows = min(bucket, self.limits.num_slots), min(bucket, self.limits.row_buckets.sizes[-1])
        tower = self.limits.tower
        sizes = {
            **dict.fromkeys(("token_ids", "positions", "token_slots"), bucket),
            "token_pages": len(self.limits.windows) * bucket,
            "token_adapters": bucket if self.limits.num_adapter_slots else 0,
            "token_is_long": bucket if self.has_two_ropes else 0,
            **dict.fromkeys(("hidden_sources", "hidden_targets"), bucket if self.hidden_cells else 0),
            "token_is_unsettled": bucket if self.limits.speculation else 0,
            "token_replay_places": bucket if self.has_replays else 0,
            "token_cells": bucket if tower else 0,
            **dict.fromkeys(ROPE_SHIFTS, bucket if tower and tower.has_mrope else 0),
            "two_way": 2 * sequences if tower and tower.is_two_way else 0,
            "query_starts": sequences + 1,
            "context_lengths": sequences,
            "slots": sequences,
            "row_tokens": rows,
            "num_sequences": 1,
            "num_decodes": 1,
        }
        ends = accumulate(sizes.values())
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
