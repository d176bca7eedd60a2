"""The static sizes of a model that takes pictures."""

from dataclasses import replace

from flax import nnx

from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import Flops
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.towers.tower import Tower
from jaxserve.models.weights import find_modules
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.tower_work import CELLS_PER_PAGE, Stage, TowerLimits

_CACHED_TOKENS = 4096
"""The least that the cache of outputs holds beside the largest picture."""


def with_tower(shapes: Shapes, model: Decoder, tower: Tower) -> Shapes:
    config, limits, defaults = tower.config, shapes.limits, model.layout.backend.defaults
    most_tokens = min(config.most_tokens, shapes.max_model_len)
    slices = {min(max(patches // config.merge**2, 1), most_tokens) for patches in defaults.tower_slices}
    tower_limits = TowerLimits(
        token_pixels=config.patch_size * config.merge,
        most_tokens=most_tokens,
        side=config.side,
        slices=Ladder(tuple(sorted({max(slices)} if config.side else slices))),
        stages=_stages(tower),
        num_pages=-(-(most_tokens + max(limits.step_tokens, _CACHED_TOKENS)) // CELLS_PER_PAGE),
        text_token_work=Flops.of(model).flops_per_token,
        has_mrope=config.rope_axes is not None,
        is_two_way=bool(config.two_way),
    )
    limits = replace(limits, tower=tower_limits)
    # Such a picture is never cut, so one bucket must hold it beside any decodes and drafts.
    whole = most_tokens + max(limits.num_slots, limits.row_buckets.sizes[-1])
    if config.two_way and whole > limits.step_tokens:
        buckets = Ladder((*limits.token_buckets.sizes, whole))
        limits = replace(limits, token_buckets=buckets, usual_step_tokens=limits.step_tokens)
    return replace(shapes, limits=limits)


def _stages(tower: Tower) -> tuple[Stage, ...]:
    config, sizes = tower.config, tower.config.layers
    patches = config.merge**2
    layer_work = patches * _flops_of(tower.layers or tower)
    pair_work = 4 * sizes.num_heads * sizes.head_dim * patches**2 * tower.layout.backend.defaults.tower_pair_cost
    # These two are rough, and small beside all the layers.
    begin_work = 2 * layer_work  # The first writes to memory are slow.
    merge_work = 2 * patches * sizes.hidden_size * (patches * sizes.hidden_size + config.output_size)
    stages = [Stage("begin", 0, begin_work)]
    for layer in range(len(sizes.layers)):
        if config.window and layer not in config.full_layers:
            stages.append(Stage("advance", layer, layer_work + pair_work * config.window**2))
        else:
            stages.append(Stage("advance", layer, layer_work, pair_work))
        if layer in config.taps:
            stages.append(Stage("tap", config.taps.index(layer), merge_work))
    return *stages, Stage("merge", 0, min(merge_work, layer_work))


def _flops_of(layer: nnx.Module) -> int:
    return sum(2 * matrices.source.num_rows * matrices.num_inputs for matrices in find_modules(layer, Matrices))
