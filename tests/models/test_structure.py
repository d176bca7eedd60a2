"""How layers, experts and tables are arranged, and the defaults that a config.json may leave out."""

from collections import Counter

import jax
import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.models import FAMILIES, read_config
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
    is_size += ("layers_block_type", "moe_latent_size")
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
