"""Runs plans on the devices. Dispatch returns at once; the result is fetched later, from any thread."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from jaxserve.protocol.messages import TokenScores
from jaxserve.runtime.execution import sampler
from jaxserve.runtime.execution.adapter_slots import AdapterSlots
from jaxserve.runtime.execution.programs import ROPE_SHIFTS, RowStates
from jaxserve.runtime.execution.sampler import NO_DRAFT, Sampled
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.plan import NO_SCORES, Fetch, Masks, Plan, Sample, SlotLoad, StepResult


class Runner:
    def __init__(
        self,
        executables: Mapping[str, Callable[..., Any]],
        weights: list[jax.Array],
        head_weights: list[jax.Array],
        shapes: Shapes,
        vocab_size: int,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.programs, self._shapes, self._vocab_size = executables, shapes, vocab_size
        self.weights, self.head_weights = weights, head_weights
        self._limits = limits = shapes.limits
        self.position_offset = shapes.position_offset
        self._fields = {bucket: shapes.batch_fields(bucket) for bucket in limits.token_buckets.sizes}
        self._slot_options = np.full(limits.num_slots + 1, sampler.idle_row(limits.num_slots))
        self._adapters, self._slot_adapters = adapters, np.zeros(limits.num_slots, np.int32)
        self._slot_is_long = np.zeros(limits.num_slots, np.int32)
        self._slot_rope_shifts = np.zeros(limits.num_slots, np.int32)
        self.reset()

    def release(self) -> None:
        """Give up the caches' memory, until the next reset."""
        self.cache: Any = None
        self._adjustments: Any = None

    def reset(self) -> None:
        """Start from empty caches. The old ones go first, since two pools would not fit."""
        self.release()
        self.cache, self._table, self.recent, self._adjustments, self._no_masks = self.programs["new_state"]()

    def forward(self, plan: Plan) -> Sample:
        self.prepare(plan)
        return self.compute(plan)

    def prepare(self, plan: Plan) -> None:
        """All that comes before the forward pass."""
        for slot, adapter in plan.adapters.items():
            assert self._adapters
            self._adapters.fill(slot, adapter, self.weights)
        for slot, snapshot in plan.rollbacks:
            self._roll_back(slot, snapshot, only_if_rejected=slot in plan.unsettled)
        for load in plan.loads:
            self._load(load)
        for slot, snapshot in plan.backups:
            self._copy_state(slot, self._limits.num_slots + snapshot)

    def compute(self, plan: Plan, **cells: list[int]) -> Sample:
        """`cells` are the plan's hidden_sources and hidden_targets, if hidden states are kept."""
        counts = np.array(plan.token_counts, np.int32)
        owners = np.repeat(np.arange(len(counts)), counts)
        bucket = self._limits.token_buckets.fit(len(owners))
        packed, slots, positions = self._pack_batch(plan, bucket, counts, owners, cells)
        self.cache, self._table, states, finite = self.programs[f"forward_{bucket}"](
            self.weights, self.cache, self._table, self.recent, packed
        )
        finite.copy_to_host_async()
        rows = self._pack_rows(plan, slots, positions) if plan.row_tokens else None

        def sample(masks: Masks | None) -> Fetch:
            sampled = None if rows is None else self._sample(states, rows, masks)
            for slot, snapshot in plan.saves:
                self._copy_state(slot, self._limits.num_slots + snapshot)
            return partial(_fetch, plan, owners, finite, sampled, states.hidden if plan.embedded_rows else None)

        return sample

    def _sample(self, states: RowStates, rows: np.ndarray, masks: Masks | None) -> Sampled:
        if masks:
            _apply_masks(rows, masks.rows)
        variants = self._shapes.sampler_variants
        variant = variants[0] if len(variants) == 1 else sampler.cheapest_variant(rows)
        self.recent, self._adjustments, sampled = self.programs[f"sample_{variant}_{len(rows)}"](
            self.head_weights,
            states,
            self.recent,
            self._adjustments,
            masks.bits if masks else self._no_masks[len(rows)],
            rows.view(np.int32).reshape(len(rows), -1),
        )
        sampled.tokens.copy_to_host_async()
        return sampled

    def _load(self, load: SlotLoad) -> None:
        self._slot_options[load.slot] = sampler.slot_options(load)
        self._slot_adapters[load.slot], slot = load.adapter_slot, np.int32(load.slot)
        self._slot_is_long[load.slot] = load.sampling.is_long
        self._slot_rope_shifts[load.slot] = load.rope_shift
        if load.snapshot is not None:
            self._copy_state(self._limits.num_slots + load.snapshot, load.slot)
        if load.cached_pages[0]:
            pages = np.zeros((len(load.cached_pages), self._shapes.table_width), np.int32)
            pages[:, : len(load.cached_pages[0])] = load.cached_pages
            self._table = self.programs["load_pages"](self._table, slot, pages)
        if load.sampling.adjusts_logits:
            rows = sampler.slot_adjustments(load, self._vocab_size)
            self._adjustments = self.programs["load_adjustments"](self._adjustments, slot, *rows)

    def _roll_back(self, slot: int, snapshot: int, *, only_if_rejected: bool) -> None:
        backup = self._limits.num_slots + snapshot
        if not only_if_rejected:
            self._copy_state(backup, slot)
        elif self.cache.recurrent:
            state = self.programs["roll_back"](
                self.cache.recurrent, np.int32(backup), np.int32(slot), self.recent.rejected
            )
            self.cache = self.cache._replace(recurrent=state)

    def _copy_state(self, source: int, target: int) -> None:
        """Snapshots lie after the slots."""
        if self.cache.recurrent:  # Of a model and the one that drafts for it, only one may have any.
            recurrent = self.programs["copy_state"](self.cache.recurrent, np.int32(source), np.int32(target))
            self.cache = self.cache._replace(recurrent=recurrent)

    def _pack_batch(
        self, plan: Plan, bucket: int, counts: np.ndarray, owners: np.ndarray, cells: dict[str, list[int]]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step's one buffer, and each real token's slot and position."""
        fields = self._fields[bucket]
        packed = np.zeros(fields["num_decodes"].stop, np.int32)

        def put(name: str, values: Any, padding: int = 0) -> None:
            if padding:
                packed[fields[name]] = padding
            packed[fields[name]][: len(values)] = values

        ends, slots, lengths = np.cumsum(counts), np.array(plan.slots), np.array(plan.context_lengths)
        positions, token_slots = np.arange(len(owners)) + (lengths - ends)[owners], slots[owners]
        put("token_ids", plan.token_ids)
        put("positions", positions)
        put("token_slots", token_slots, padding=self._limits.num_slots)
        put("token_pages", [], padding=self._limits.num_pages)
        packed[fields["token_pages"]].reshape(-1, bucket)[:, : len(owners)] = plan.token_pages
        if self._adapters:
            put("token_adapters", self._slot_adapters[token_slots])
        if self._shapes.has_two_ropes:
            put("token_is_long", self._slot_is_long[token_slots])
        for name, values in cells.items():
            put(name, values, padding=self._shapes.hidden_cells)
        if self._limits.tower:
            self._pack_sights(plan, packed, fields, token_slots, ends - counts)
        if plan.unsettled:
            put("token_is_unsettled", np.array([slot in plan.unsettled for slot in plan.slots])[owners])
        if any(plan.unsettled.values()):
            replayed = np.array([plan.unsettled.get(slot, 0) for slot in plan.slots])
            places = np.arange(1, len(owners) + 1) - (ends - counts)[owners]
            put("token_replay_places", np.where(places <= replayed[owners], places, 0))
        put("query_starts", ends - counts, padding=len(owners))
        put("context_lengths", lengths)
        put("slots", slots)
        put("row_tokens", plan.row_tokens)
        put("num_sequences", [len(slots)])
        put("num_decodes", [len(list(takewhile((1).__eq__, plan.token_counts)))])
        return packed, token_slots, positions

    def _pack_sights(
        self, plan: Plan, packed: np.ndarray, fields: dict[str, slice], token_slots: np.ndarray, starts: np.ndarray
    ) -> None:
        cells = packed[fields["token_cells"]]
        cells.fill(-1)
        shifts = packed[fields[ROPE_SHIFTS[0]].start : fields[ROPE_SHIFTS[-1]].stop].reshape(-1, len(cells))
        shifts[:, : len(token_slots)] = self._slot_rope_shifts[token_slots]
        two_way = packed[fields["two_way"]].reshape(-1, 2)
        for sight in plan.sights:
            own = slice(starts[sight.place], starts[sight.place] + len(sight.cells))
            cells[own] = sight.cells
            if len(shifts):
                shifts[:, own] = sight.rope_shifts
            if len(two_way):
                two_way[sight.place] = sight.picture

    def _pack_rows(self, plan: Plan, token_slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        tokens = np.array(plan.row_tokens)
        slots = np.full(self._limits.row_buckets.fit(len(tokens)), self._limits.num_slots)
        slots[: len(tokens)] = token_slots[tokens]
        rows = self._slot_options[slots]
        real = rows[: len(tokens)]
        real["position"], real["target"] = positions[tokens] + 1 + self.position_offset, plan.row_targets
        real["alternatives"] = plan.row_alternatives
        if plan.draft_counts:  # Their sequences come last, each with a row before its drafts' rows.
            follows_its_own = np.diff(real["slot"], prepend=-1) == 0
            is_draft = follows_its_own & np.isin(real["slot"], list(plan.draft_counts))
            real["draft"] = np.where(is_draft, 0, NO_DRAFT)  # The device puts in the drafts themselves.
        return rows


def _apply_masks(rows: np.ndarray, masked: list[int]) -> None:
    rows["is_masked"][masked] = True
    is_unmasked_draft = (rows["draft"] != NO_DRAFT) & (rows["is_masked"] == 0)
    if is_unmasked_draft.any():  # Where a grammar's masks end, no draft may be kept: those rows sample nothing.
        rows["target"][is_unmasked_draft & np.isin(rows["slot"], rows["slot"][masked])] = 0


def _fetch(
    plan: Plan, owners: np.ndarray, finite: jax.Array, sampled: Sampled | None, hidden: jax.Array | None
) -> StepResult:
    broken, forward_ended_at = owners[~np.asarray(finite)[: len(owners)]].tolist(), time.monotonic()
    tokens = np.asarray(sampled.tokens)[: len(plan.row_tokens)] if sampled else np.zeros(0, np.int32)
    broken += [owners[plan.row_tokens[row]].item() for row in np.flatnonzero(tokens < 0)]
    scores = {}
    if sampled and max(plan.row_alternatives) != NO_SCORES:
        logprobs, ranking = np.asarray(sampled.logprobs).tolist(), np.asarray(sampled.ranking).tolist()
        scores = {
            row: _scores(logprobs[row][: k + 1], ranking[row][: k + 1])
            for row, k in enumerate(plan.row_alternatives)
            if k != NO_SCORES
        }
    embeddings = {slot: np.asarray(hidden)[row].astype("<f4").tobytes() for slot, row in plan.embedded_rows.items()}
    return StepResult(
        tokens=tokens.tolist(),
        scores=scores,
        embeddings=embeddings,
        broken=frozenset(broken),
        forward_ended_at=forward_ended_at,
    )


def _scores(logprobs: list[float], ranking: list[int]) -> TokenScores:
    """A mask may leave fewer alternatives than were asked for."""
    end = len(logprobs) - logprobs[1:].count(-math.inf)
    return TokenScores(logprobs[0], ranking[0], ranking[1:end], logprobs[1:end])
