"""How layers, experts and tables are arranged, and the defaults that a config.json may leave out."""

from collections import Counter

import jax
import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.models import FAMILIES, read_config
from jaxserve.models.caches import CacheLayout
from jaxserve.models.layers.attention import KeyValueSpec
from jaxserve.models.layers.block import find_repeats
from jaxserve.models.layers.experts import _arrange

arrange = jax.jit(_arrange, static_argnums=(1, 2))
# transformers' own defaults for these make no model that could run.
MENDED_DEFAULTS = {"glm4_moe": {"num_attention_heads": 32}}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_key_that_config_json_leaves_out_means_what_it_does_to_transformers(family):
    model_type = family.MODEL_TYPES[0]
    full = hf.AutoConfig.for_model(model_type, **MENDED_DEFAULTS.get(model_type, {})).to_dict()
    is_size = ("vocab_size", "hidden_size", "intermediate_size", "_layers", "_heads", "_head_dim", "n_", "num_experts")
    sizes = {key: value for key, value in full.items() if key.endswith(is_size) or key.startswith(is_size)}
    bare = {key: value for key, value in sizes.items() if key not in family.DEFAULTS}
    assert read_config(bare | {"model_type": full["model_type"]}) == read_config(full)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_folding_layers_into_loops_keeps_their_order(blocks):
    unfolded = []
    for start, times, runs in find_repeats(blocks):
        assert start == len(unfolded)
        unfolded += [block for block, count in runs for _ in range(count)] * times
    assert unfolded == blocks


def test_a_pattern_of_layers_is_compiled_once():
    assert find_repeats([2] + [0, 0, 0, 1] * 12 + [0, 0]) == (
        (0, 1, ((2, 1),)),
        (1, 12, ((0, 3), (1, 1))),
        (49, 1, ((0, 2),)),
    )


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_every_choice_gets_a_row_in_a_tile_of_its_expert_and_only_chosen_experts_get_tiles(experts):
    rows, tiles = jax.tree.map(np.asarray, arrange(np.array(experts), 5, 4))
    held = np.array(experts) < 5
    assert len(set(rows)) == len(rows)
    assert list(tiles.matrices[rows[held] // 4]) == [expert for expert in experts if expert < 5]
    assert (rows[held] // 4 < tiles.num_used).all() and (rows[~held] // 4 >= len(tiles.matrices)).all()
    assert tiles.num_used == sum(-(-count // 4) for expert, count in Counter(experts).items() if expert < 5)


def test_layers_of_gemma_3_27b_share_pages_with_little_waste_and_no_two_have_one_place():
    _, config = read_config({"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024})
    layout = CacheLayout.of([KeyValueSpec.of(config, config.window_of(layer.mixer)) for layer in config.layers])
    [(_, layers_per_page)] = layout.paged
    assert (layers_per_page, Counter(layout.windows)) == (10, {None: 1, 1024: 6})
    assert len(set(layout.places)) == 62
    assert [layout.windows[table] for table, _ in layout.places[:6]] == [1024] * 5 + [None]


@given(st.lists(st.tuples(st.sampled_from([64, 128]), st.sampled_from([None, 8, 32])), min_size=1, max_size=40))
def test_layers_of_any_shapes_get_places_of_their_own_in_tables_of_their_windows(layers):
    specs = [KeyValueSpec(num_heads=2, num_kv_heads=1, head_dim=size, window=window) for size, window in layers]
    layout = CacheLayout.of(specs)
    arrays = [layout.index_of(spec) for spec in specs]
    assert len(set(zip(arrays, layout.places, strict=True))) == len(specs)
    for spec, array, place in zip(specs, arrays, layout.places, strict=True):
        shape, layers_per_page = layout.paged[array]
        assert (shape.head_dim, layout.windows[place.table]) == (spec.head_dim, spec.window)
        assert place.depth < layers_per_page
