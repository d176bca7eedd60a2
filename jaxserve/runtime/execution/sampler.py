"""From logits to tokens. Every option is an array with one entry a row, and nothing is sorted.

A row's token is the best of its allowed logits plus Gumbel noise, and the noise is a function of the
sequence's key and the position alone. Each costly part runs only in a step where some row needs it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.protocol.messages import Sampling
from jaxserve.runtime.scheduling.plan import NO_SCORES, SAMPLE, SlotLoad
from jaxserve.sampling_params import KNOBS

type Logits = Float[Array, "rows vocab"]
type Variant = Literal["native", "plain", "filtered", "full"]
"""Who skips the costly parts. The CPU's kernel does so for each row. A GPU would wait for the host at every branch,
so for XLA the host picks a program: plain has temperature and min_p, filtered adds top_k and top_p, and full has all.
Each of those applies grammars' masks, which are a thirty-second the size of the logits.
"""
XLA_VARIANTS: tuple[Variant, ...] = "plain", "filtered", "full"

_GREEDY_BELOW = 1e-5
_HUGE = 1e30
# A token's history is one integer: three flags, and above them the times that it was generated.
_IN_PROMPT, _STOPS, _LISTED, _GENERATED = 1, 2, 4, 8
# A row's `scoring` is flags too. With none, its scores are the logprobs of the model's own logits.
_AFTER_MASK, _AFTER_ALL, _AS_LOGITS = 1, 2, 4

ROW = np.dtype(
    [
        (name, np.int32)
        for name in ("slot", "position", "target", "alternatives", "top_k", "adjusts", "may_stop_at", "draft")
    ]
    + [(name, np.uint32) for name in ("is_masked", "lists_tokens", "scoring", "key_high", "key_low")]
    + [(name, np.float32) for name in KNOBS]
)
"""One row's options. `position` is that of the token being chosen, and `draft` the guess that it would follow."""
NO_DRAFT = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Adjustments:
    """For penalties, logit_bias, min_tokens and listed logprobs. A slot's rows are garbage until they are used."""

    history: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]


class Sampled(NamedTuple):
    tokens: Int[Array, " rows"]
    """-1 where the logits were not finite."""
    logprobs: Float[Array, "rows 1+alternatives"]
    """The token's, then the best alternatives'."""
    ranking: Int[Array, "rows 1+alternatives"]
    """The token's rank, then the best alternatives' ids."""


def idle_row(num_slots: int) -> np.ndarray:
    """The options of a padding row, which asks for nothing and writes to no slot."""
    row = np.zeros((), ROW)
    row["slot"], row["target"], row["alternatives"], row["top_p"] = num_slots, SAMPLE, NO_SCORES, 1
    row["draft"] = NO_DRAFT
    return row


def slot_options(load: SlotLoad) -> tuple[float, ...]:
    """A ROW with all that stays the same from step to step."""
    sampling = load.sampling
    knobs = {name: min(sampling.knobs.get(name, knob.neutral), _HUGE) for name, knob in KNOBS.items()}
    knobs["repetition_penalty"] = max(knobs["repetition_penalty"], 1 / _HUGE)
    if knobs["temperature"] < _GREEDY_BELOW:
        knobs["temperature"] = 0
    return (
        *(load.slot, 0, SAMPLE, NO_SCORES, sampling.top_k, sampling.adjusts_logits),
        # Masks see to min_tokens, since they know when nothing but a stop is left.
        *(0 if sampling.has_masks else load.prompt_length + sampling.min_tokens, NO_DRAFT, False),
        bool(sampling.logprob_token_ids),
        _scoring(sampling),
        *divmod(load.noise_key, 1 << 32),
        *knobs.values(),
    )


def _scoring(sampling: Sampling) -> int:
    stage, kind = sampling.logprobs_mode.split("_")
    return _AFTER_MASK * bool(sampling.grammar) | _AFTER_ALL * (stage == "processed") | _AS_LOGITS * (kind == "logits")


def slot_adjustments(load: SlotLoad, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Rebuild a slot's rows of `Adjustments` from the sequence's tokens."""
    output = np.array(load.tokens[load.prompt_length :], np.int32)
    history = (np.bincount(output, minlength=vocab_size) * _GENERATED).astype(np.int32)
    history[load.tokens[: load.prompt_length]] |= _IN_PROMPT
    history[list(load.sampling.stop_ids)] |= _STOPS
    history[load.sampling.logprob_token_ids] |= _LISTED
    bias = np.zeros(vocab_size, np.float32)
    given = np.frombuffer(load.sampling.logit_bias, [("token", "<i4"), ("bias", "<f4")])
    bias[given["token"]] = given["bias"]
    return history, bias


def cheapest_variant(rows: np.ndarray) -> Variant:
    """The least of XLA_VARIANTS that serves these rows."""
    if rows["adjusts"].any() or (rows["alternatives"] != NO_SCORES).any():
        return "full"
    is_filtered = (rows["temperature"] > 0) & ((rows["top_k"] > 0) | (rows["top_p"] < 1))
    return "filtered" if is_filtered.any() else "plain"


def count_real_rows(packed_rows: Int[Array, "rows fields"], num_slots: int) -> Int[Array, ""]:
    return (unpack(packed_rows)["slot"] < num_slots).sum(dtype=jnp.int32)


def sample(
    logits: Logits,
    packed_rows: Int[Array, "rows fields"],
    adjustments: Adjustments,
    masks: Int[Array, "rows words"],
    *,
    max_alternatives: int,
    variant: Variant,
    kernel: NativeSampler | None = None,
    has_drafts: bool = False,
) -> tuple[Sampled, Bool[Array, " rows"], Adjustments]:
    """Choose or score each row's token. Also returns whether each extends its sequence."""
    row = unpack(packed_rows)
    # The rows whose drafts lead up to each row.
    leads = jnp.tril(row["slot"][:, None] == row["slot"]) & (row["draft"] != NO_DRAFT) if has_drafts else None
    if variant == "native":
        assert kernel
        state = adjustments.history, adjustments.bias
        sampled = Sampled(*kernel(logits, packed_rows, *state, masks, max_alternatives=max_alternatives))
    else:
        sampled = _sample_in_xla(logits, row, adjustments, masks, leads, max_alternatives, variant)
    tokens = sampled.tokens
    extends = (tokens >= 0) & (row["target"] == SAMPLE)
    if leads is not None:  # A token counts only if every draft before it came true.
        extends &= ~(leads & (row["draft"] != jnp.roll(tokens, 1))).any(-1)
    slots = jnp.where(extends & (row["adjusts"] != 0), row["slot"], len(adjustments.history))
    history = adjustments.history.at[slots, tokens].add(_GENERATED, mode="drop")
    return sampled, extends, Adjustments(history=history, bias=adjustments.bias)


def after_inputs(packed_rows: Int[Array, "rows fields"], tokens: Array, positions: Array) -> Int[Array, "rows fields"]:
    """The rows, with the token that each follows and the position that it chooses, which the host may not know."""
    drafts = jnp.where(unpack(packed_rows)["draft"] == NO_DRAFT, NO_DRAFT, tokens)
    names = ROW.names or ()
    return packed_rows.at[:, names.index("draft")].set(drafts).at[:, names.index("position")].set(positions)


def unpack(packed_rows: Int[Array, "rows fields"]) -> dict[str, Array]:
    return {name: lax.bitcast_convert_type(packed_rows[:, i], ROW[name]) for i, name in enumerate(ROW.names or ())}


def _sample_in_xla(
    logits: Logits,
    row: dict[str, Array],
    adjustments: Adjustments,
    masks: Int[Array, "rows words"],
    leads: Array | None,
    max_alternatives: int,
    variant: Variant,
) -> Sampled:
    finite = jnp.isfinite(logits).all(-1)
    samples = finite & (row["target"] == SAMPLE)
    adjusted = logits
    if variant == "full":
        adjusted = _adjust(logits, row, samples & (row["adjusts"] != 0), adjustments, leads)
    is_masked = samples & (row["is_masked"] != 0)
    masked = _mask(adjusted, masks, is_masked)
    chosen, processed = _draw(masked, row, samples & (row["temperature"] > 0), filters=variant != "plain")
    tokens = jnp.where(samples, chosen, jnp.maximum(row["target"], 0))
    shape = (len(logits), 1 + max_alternatives)
    scores = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)
    if variant == "full":
        history = adjustments.history.at[row["slot"]].get(mode="clip")
        is_unlisted = (samples & (row["lists_tokens"] != 0))[:, None] & ((history & _LISTED) == 0)
        raw = _mask(logits, masks, is_masked & (row["scoring"] & _AFTER_MASK != 0))
        scored = jnp.where((samples & (row["scoring"] & _AFTER_ALL != 0))[:, None], processed, raw)
        scores = _score(scored, tokens, is_unlisted, row["scoring"] & _AS_LOGITS != 0, max_alternatives)
    return Sampled(jnp.where(finite, tokens, -1), *scores)


def _best(values: Logits) -> Int[Array, " rows"]:
    # Two plain reductions vectorise on a CPU, and argmax does not.
    ids = jnp.arange(values.shape[1], dtype=jnp.float32)
    return jnp.where(values == values.max(-1, keepdims=True), ids, ids[-1]).min(-1).astype(jnp.int32)


def _at(values: Logits, tokens: Int[Array, " rows"]) -> Float[Array, "rows 1"]:
    return jnp.take_along_axis(values, tokens[:, None], axis=-1, mode="clip")


def _adjust(
    logits: Logits, row: dict[str, Array], adjusts: Bool[Array, " rows"], state: Adjustments, leads: Array | None
) -> Logits:
    history, bias = (array.at[row["slot"]].get(mode="clip") for array in (state.history, state.bias))
    if leads is not None:
        drafts = jnp.where(leads, row["draft"], logits.shape[1])
        history = history.at[jnp.arange(len(logits))[:, None], drafts].add(_GENERATED, mode="drop")
    generated, repetition = history // _GENERATED, row["repetition_penalty"][:, None]
    adjusted = logits + bias
    repeated = jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
    adjusted = jnp.where((history & ~(_STOPS | _LISTED)) != 0, repeated, adjusted)
    adjusted -= generated * row["frequency_penalty"][:, None] + (generated > 0) * row["presence_penalty"][:, None]
    too_soon = ((history & _STOPS) != 0) & (row["position"] < row["may_stop_at"])[:, None]
    return jnp.where(adjusts[:, None], jnp.where(too_soon, -jnp.inf, jnp.clip(adjusted, -_HUGE, _HUGE)), logits)


def _mask(logits: Logits, masks: Int[Array, "rows words"], is_masked: Bool[Array, " rows"]) -> Logits:
    words = jnp.where(is_masked[:, None], masks, -1)
    bits = (words[..., None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] != 0, logits, -jnp.inf)


def _noise(row: dict[str, Array], vocab_size: int) -> Logits:
    """Gumbel noise. Each token's is a keyed hash of its id, which costs a fifth of what jax.random's does on a CPU."""

    def mix(bits: Array) -> Array:  # MurmurHash3's finaliser.
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        return bits ^ bits >> 16

    low = mix(row["key_low"] ^ mix(row["position"].astype(jnp.uint32)))
    high = mix(row["key_high"] + low)
    bits = mix(mix(jnp.arange(vocab_size, dtype=jnp.uint32) ^ low[:, None]) + high[:, None])
    # Small values keep all their bits as floats, and it is they that let an unlikely token win.
    uniform = ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * ((1 - 2**-23) / 2**31)
    return -jnp.log(-jnp.log1p(-uniform))


def _heat(logits: Logits, row: dict[str, Array], is_random: Bool[Array, " rows"]) -> tuple[Logits, Logits]:
    """The logits over the temperature, with the best at 0, and the same with noise."""
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.where(is_random, row["temperature"], 1)[:, None]
    return scaled, jnp.where(is_random[:, None], scaled + _noise(row, logits.shape[1]), scaled)


def _draw(
    logits: Logits, row: dict[str, Array], is_random: Bool[Array, " rows"], *, filters: bool
) -> tuple[Int[Array, " rows"], Logits]:
    """Apply temperature, min_p, top_k and top_p, in that order, with no branch and no loop whose length is data.

    Also returns the logits that the token was drawn from.
    """
    scaled, noisy = _heat(logits, row, is_random)
    allowed = scaled >= jnp.log(row["min_p"])[:, None]
    if filters:
        allowed &= _leading(scaled, jnp.ones_like(scaled), row["top_k"]) | (row["top_k"] <= 0)[:, None]
        weights = jnp.where(allowed, jnp.exp(scaled), 0)
        allowed &= _leading(scaled, weights, row["top_p"] * weights.sum(-1)) | (row["top_p"] >= 1)[:, None]
    drawn_from = jnp.where(allowed, logits / row["temperature"][:, None], -jnp.inf)
    return _best(jnp.where(allowed, noisy, -jnp.inf)), jnp.where(is_random[:, None], drawn_from, logits)


def _leading(scaled: Logits, weights: Logits, needed: Array) -> Bool[Array, "rows vocab"]:
    """The fewest best tokens whose weights add up to `needed`, and those that tie with the last of them.

    Floats of one sign are ordered as their bits are, so the edge is found exactly, one hexadecimal digit a pass.
    """
    depth = lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32)

    def next_digit(turn: Array, edge: Array) -> Array:
        shift = (28 - 4 * turn).astype(jnp.uint32)
        candidates = edge[:, None] + (jnp.arange(1, 16, dtype=jnp.uint32) << shift)
        above = jnp.where(depth[:, None] < candidates[..., None], weights[:, None], 0).sum(-1)
        return edge + ((above < needed[:, None]).sum(-1, dtype=jnp.uint32) << shift)

    return depth <= lax.fori_loop(0, 8, next_digit, jnp.zeros(len(scaled), jnp.uint32))[:, None]


def _score(
    logits: Logits,
    tokens: Int[Array, " rows"],
    is_unlisted: Bool[Array, "rows vocab"],
    as_logits: Bool[Array, " rows"],
    max_alternatives: int,
) -> tuple[Array, Array]:
    own = _at(logits, tokens)
    rank = 1 + (logits > own).sum(-1, keepdims=True, dtype=jnp.int32)
    top, top_ids = _top(jnp.where(is_unlisted, -jnp.inf, logits), max_alternatives)
    # One subtraction serves both, so that a token's logprob equals its entry among the alternatives exactly.
    reported = jnp.concatenate([own, top], -1)
    logprobs = jnp.minimum(reported - jax.nn.logsumexp(logits, -1, keepdims=True), 0)
    return jnp.where(as_logits[:, None], reported, logprobs), jnp.concatenate([rank, top_ids], -1)


def _top(logits: Logits, k: int, block: int = 128) -> tuple[Array, Array]:
    """lax.top_k sorts its whole input on a GPU. The k best lie in the k best blocks, so it is given only those."""
    rows, vocab_size = logits.shape
    blocks = jnp.pad(logits, ((0, 0), (0, -vocab_size % block)), constant_values=-jnp.inf).reshape(rows, -1, block)
    best_blocks = jnp.sort(lax.top_k(blocks.max(-1), min(max(k, 1), blocks.shape[1]))[1])
    values, places = lax.top_k(jnp.take_along_axis(blocks, best_blocks[..., None], axis=1).reshape(rows, -1), k)
    return values, jnp.take_along_axis(best_blocks, places // block, axis=1) * block + places % block
