"""The forward pass that a trainer differentiates: whole sequences and no pages, through the engine's own layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import ALL_ROWS, Batch
from jaxserve.models.caches import CacheSpec, LayerCache
from jaxserve.models.config import LayerKind, LayerType, ModelConfig
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.basic import Head, Hidden, RMSNorm
from jaxserve.models.layers.block import Block, Repeat
from jaxserve.models.sharding import Layout
from jaxserve.models.ties import tie_gradients
from jaxserve.pallas_kernels.attention.dense import map_in_pieces

type _TokenIds = Int[Array, "batch length"]
type _Layers = tuple[Any, Array]
"""A block's stacks, and the number of the layer that each entry belongs to."""
type _Lent = dict[LayerType | None, Array]
"""For each type of layer that borrows a cache: the keys and values of the latest layer of that type."""
type _Carried = tuple[Hidden, _Lent]

_ROWS_AT_ONCE = 512


class Model(Protocol):
    """What this pass needs of a `Decoder`."""

    config: ModelConfig
    layout: Layout
    blocks: nnx.List[Block]
    entries: tuple[int, ...]
    schedule: tuple[Repeat, ...]
    cache_specs: tuple[CacheSpec | None, ...]
    final_norm: RMSNorm
    head: Head

    def begin(self, batch: Batch) -> tuple[Hidden, Batch]: ...


def logits(model: Model, token_ids: ArrayLike) -> Float[Array, "batch length vocab"]:
    return _run(_logits, *nnx.split(model), _checked(model, token_ids))


def logprobs(model: Model, token_ids: ArrayLike) -> Float[Array, "batch length-1"]:
    return _run(_logprobs, *nnx.split(model), _checked(model, token_ids))


def _checked(model: Model, token_ids: Any) -> _TokenIds:
    config, is_traced = model.config, isinstance(token_ids, jax.core.Tracer)
    try:
        ids: Any = token_ids if is_traced else np.asarray(token_ids)
    except ValueError as error:
        raise ValueError("The rows of token_ids differ in length. Pad them on the right, with any token.") from error
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"token_ids must be integers as [batch, length], and is {ids.dtype}{list(ids.shape)}.")
    if ids.shape[1] > config.context_length:
        raise ValueError(f"These rows have {ids.shape[1]:,} tokens, and the context is {config.context_length:,}.")
    if not is_traced and len(unknown := ids[(ids < 0) | (ids >= config.vocab_size)]):
        raise ValueError(f"token_ids holds {unknown[0]}, and the model's ids are 0 to {config.vocab_size - 1:,}.")
    return ids.astype(np.int32)


@partial(jax.jit, static_argnums=0)
def _run(finish: Callable[..., Array], graph: nnx.GraphDef[Model], state: Any, token_ids: _TokenIds) -> Array:
    model = nnx.merge(graph, state)
    layout, (weights, structure) = model.layout, jax.tree.flatten(state)

    def on_one_device(weights: list[Array], token_ids: _TokenIds) -> Array:
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        return finish(model, _last_hidden(model, token_ids).astype(layout.dtype), token_ids)

    shardings = [layout.sharding(*variable.logical_axes) for _, variable in nnx.to_flat_state(state)]
    on_each = layout.on_each_device(on_one_device, (shardings, layout.sharding()), layout.sharding())
    with jax.default_matmul_precision(layout.matmul_precision):
        results = on_each(weights, token_ids)
    # A traced id cannot be refused, and JAX would clamp it in silence. All that depends on a bad one is NaN.
    is_spoilt = jnp.cumsum((token_ids < 0) | (token_ids >= model.config.vocab_size), 1) > 0
    return jnp.where(is_spoilt[..., None] if finish is _logits else is_spoilt[:, 1:], jnp.nan, results)


def _whole_logits(model: Model, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    return model.head.all_logits(hidden, ALL_ROWS)


def _logits(model: Model, hidden: Hidden, token_ids: _TokenIds) -> Array:
    return _whole_logits(model, hidden).reshape(*token_ids.shape, -1)


def _logprobs(model: Model, hidden: Hidden, token_ids: _TokenIds) -> Array:
    def score(piece: tuple[Hidden, Array]) -> Array:
        scores = jax.nn.log_softmax(_whole_logits(model, piece[0]))
        return jnp.take_along_axis(scores, piece[1][:, None], -1, mode="clip")[:, 0]

    tokens = len(hidden)
    count = -(-tokens // _ROWS_AT_ONCE)
    rows = jnp.minimum(jnp.arange(tokens + -tokens % count), tokens - 1).reshape(count, -1)
    scores = map_in_pieces(score, (hidden[rows], jnp.roll(token_ids.ravel(), -1)[rows]), 1)
    return scores.ravel()[:tokens].reshape(token_ids.shape)[:, :-1]


def _last_hidden(model: Model, token_ids: _TokenIds) -> Hidden:
    """The engine's loop picks entries out of whole stacks, and the gradient of each pick would be as large as the
    stack. This one scans over the stacks, and gives each layer a block that holds its entry alone.
    """
    config, layout, (sequences, length) = model.config, model.layout, token_ids.shape
    positions = jnp.tile(jnp.arange(length), sequences)
    short_context = config.rope and config.rope.short_context
    batch = Batch(
        token_ids=token_ids.ravel(),
        positions=positions,
        rope_positions=positions,
        is_long=jnp.full(len(positions), True) if short_context and length > short_context else None,
    )
    hidden, batch = model.begin(batch)

    def layer(graph: nnx.GraphDef[Block], kind: LayerKind, carried: _Carried, own: _Layers) -> tuple[_Carried, None]:
        hidden, lent = carried
        weights, number = own
        block = nnx.merge(graph, jax.tree.map(lambda entry: entry[None], weights))
        spec = block.cache_spec
        cache = LayerCache(spec.for_training(layout, length), lent.get(kind.mixer)) if spec else None
        hidden, stored = block(hidden, 0, replace(batch, layer=number), cache)
        return (hidden, lent | {kind.mixer: stored} if kind.mixer in lent else lent), None

    def period(layers: list[Callable[..., Any]], carried: _Carried, runs: list[_Layers]) -> tuple[_Carried, None]:
        for one_layer, run in zip(layers, runs, strict=True):  # Only each layer's input is kept for the backward pass.
            carried, _ = lax.scan(jax.checkpoint(one_layer), carried, run)
        return carried, None

    graphs, stacks = zip(*map(_split_into_stacks, model.blocks), strict=True)
    lent = _nothing_lent_yet(model, len(hidden))
    for repeat in model.schedule:
        layers: list[Callable[..., Any]] = []
        runs, first, per_period = [], repeat.start, Counter[int]()
        for block, count in repeat.runs:
            per_period[block] += count
        for block, count in repeat.runs:
            periods = np.arange(repeat.times)[:, None]
            entries = model.entries[first] + periods * per_period[block] + np.arange(count)
            numbers = first + periods * per_period.total() + np.arange(count)
            runs.append((jax.tree.map(partial(_take, entries), stacks[block]), jnp.asarray(numbers)))
            layers.append(partial(layer, graphs[block], config.layers[first]))
            first += count
        (hidden, lent), _ = lax.scan(partial(period, layers), (hidden, lent), runs)
    return model.final_norm(hidden)


def _nothing_lent_yet(model: Model, num_tokens: int) -> _Lent:
    lent = {}
    for borrower in model.config.cache_sources:
        spec = model.cache_specs[borrower]
        assert isinstance(spec, KeyValueSpec)
        _, kv_heads = spec.place_heads(model.layout)
        shape = num_tokens, 2, kv_heads.shape[1], spec.head_dim
        lent[model.config.layers[borrower].mixer] = jnp.zeros(shape, model.layout.operand_dtype)
    return lent


def _split_into_stacks(block: Block) -> tuple[nnx.GraphDef[Block], Any]:
    tie_gradients(block)
    return nnx.split(block)


def _take(entries: np.ndarray, stack: Array) -> Array:
    """A stack that is taken whole is not copied."""
    return stack.reshape(*entries.shape, *stack.shape[1:]) if entries.size == len(stack) else stack[entries]
