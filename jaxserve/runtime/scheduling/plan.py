"""A step as plain data: all that the runner sees, and all that it returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from jaxserve.protocol.messages import Adapter, Sampling, TokenScores
from jaxserve.protocol.prompt_parts import Picture

ON_DEVICE = -1
"""Stands for a token that only the device knows: the step in flight is sampling it, or a proposer will draft it."""
SAMPLE = -1
"""The target of a row that samples its token."""
NO_SCORES = -1
NO_ADAPTER = -1

type Drafts = dict[int, list[int]]
"""By slot."""


class SlotLoad(Struct, frozen=True, kw_only=True):
    """A sequence takes over a slot: a row of each page table, of the recurrent state and of the sampler's state."""

    slot: int
    cached_pages: list[list[int]]
    """The first entries of each table."""
    snapshot: int | None
    """The recurrent state at the end of those pages, unless the store has put that in the slot."""
    sampling: Sampling
    noise_key: int
    prompt_length: int
    tokens: list[int]
    adapter_slot: int = NO_ADAPTER
    rope_shift: int = 0
    """For M-RoPE: what is added to the position of every token after its pictures."""


class Copy(NamedTuple):
    """An entry of the store, and its place on the devices."""

    place: int
    key: bytes
    lacks_draft: bool = False


class Moves(NamedTuple):
    """Saves read the devices before restores write them."""

    saves: list[Copy]
    restores: list[Copy]
    used: list[bytes]
    """Entries that the store should keep for longer."""


class Transfers(NamedTuple):
    """What moves between the devices and the store, after the steps that have been dispatched and before the next."""

    pages: Moves | None
    states: Moves | None
    """They are saved from snapshots, and restored to slots."""


class CatchUp(NamedTuple):
    """Tokens that a draft model left out before, and computes now."""

    slot: int
    start: int
    tokens: list[int]
    pages: list[int]
    """The sequence's, as far as these tokens."""


class Encoding(Struct, frozen=True, kw_only=True):
    """Some units of the tower's work. The first of a picture's brings the picture, and the pages for its outputs."""

    first_unit: int
    end_unit: int
    picture: Picture | None = None
    pages: list[int] = []


class Sight(NamedTuple):
    """What pictures mean for one sequence's tokens in a step."""

    place: int
    """The sequence's, in the plan."""
    cells: list[int]
    """Where each token is among the tower's outputs, or -1 for text."""
    rope_shifts: list[list[int]]
    """For each of M-RoPE's axes, and each token."""
    picture: tuple[int, int]
    """The positions at which the last picture among these tokens starts and ends."""


class Plan(Struct, kw_only=True):
    """Before the forward pass come adapters, rollbacks, loads, backups and encodings, in that order."""

    adapters: dict[int, Adapter] = {}
    """To be put into these adapter slots."""
    rollbacks: list[tuple[int, int]] = []
    """A slot, and the snapshot that its recurrent state goes back to. If it is unsettled, only on a rejection."""
    loads: list[SlotLoad] = []
    backups: list[tuple[int, int]] = []
    """A slot, and the snapshot that keeps its recurrent state from before this step's drafts."""
    saves: list[tuple[int, int]] = []
    """A slot, and the snapshot to which its recurrent state is copied after the step."""
    encodings: list[Encoding] = []
    sights: list[Sight] = []

    # One entry for each sequence, decodes first.
    slots: list[int] = []
    token_counts: list[int] = []
    context_lengths: list[int] = []

    draft_counts: dict[int, int] = {}
    """By slot: how many of a sequence's last tokens in this step are drafts."""
    unsettled: dict[int, int] = {}
    """The slots that are planned as if the step in flight will keep all their drafts, which the device corrects.

    Each has the number of its first tokens that are a replay, which only a rejection makes necessary.
    """
    left_out: list[int] = []
    """The slots whose tokens a draft model does not compute in this step."""
    catch_ups: list[CatchUp] = []
    embedded_rows: dict[int, int] = {}
    """By slot: the row whose hidden state is the sequence's embedding."""

    # One entry for each token.
    token_ids: list[int] = []
    token_pages: list[list[int]] = []
    """A list for each table."""

    # One entry for each row of logits.
    row_tokens: list[int] = []
    """The index of the token whose logits the row holds."""
    row_targets: list[int] = []
    """The prompt token that the row scores, or SAMPLE."""
    row_alternatives: list[int] = []
    """How many top logprobs the row reports, or NO_SCORES."""

    def add_row(self, token: int, target: int, alternatives: int) -> None:
        self.row_tokens.append(token)
        self.row_targets.append(target)
        self.row_alternatives.append(alternatives)

    def drafts(self) -> Drafts:
        """The host's guesses."""
        if not self.draft_counts:
            return {}
        ends = dict(zip(self.slots, accumulate(self.token_counts), strict=True))
        return {slot: self.token_ids[ends[slot] - count : ends[slot]] for slot, count in self.draft_counts.items()}


class Masks(NamedTuple):
    """The tokens that some of a step's rows may take. These follow the plan, once the step before has ended."""

    rows: list[int]
    bits: np.ndarray
    """int32, with a row for each row of the bucket. Token t is bit t % 32 of word t // 32."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class StepResult(Struct, frozen=True, kw_only=True):
    tokens: list[int]
    """One for each row."""
    scores: dict[int, TokenScores] = {}
    """By row."""
    broken: frozenset[int] = frozenset()
    """The sequences, by place in the plan, that met NaN or infinity."""
    embeddings: dict[int, bytes] = {}
    """By slot."""
    drafts: Drafts = {}
    """Those that were computed, up to the first that a grammar forbids."""
    forward_ended_at: float = 0.0
    """By time.monotonic. Sampling took the rest of the step."""


type Fetch = Callable[[], StepResult]
"""Waits for a step's result."""
type Sample = Callable[[Masks | None], Fetch]
"""Dispatches the rest of a step whose forward pass is under way. Call it before the next step is dispatched."""


class Forward(NamedTuple):
    """A forward pass under way."""

    sample: Sample
    drafts: Callable[[], Drafts] = dict
    """Waits for its drafts, which are made before the pass begins. A grammar's masks depend on them."""
