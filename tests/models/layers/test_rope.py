import copy

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from jaxserve import StartupError
from jaxserve.models import read_config

BASE = {
    "model_type": "llama",
    "vocab_size": 9,
    "hidden_size": 256,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32768,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.1}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ],
    ids=str,
)
def test_every_spelling_gives_the_frequencies_that_transformers_does(spelling):
    expected = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(BASE | spelling)))
    rope = read_config(BASE | spelling)[1].rope
    np.testing.assert_allclose(rope.frequencies, expected.inv_freq.numpy(), rtol=1e-5)
    assert rope.magnitude == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "linear"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_key_value_heads": 3}, "KV heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "limit is 1,024"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"model_type": "mixtral", "num_key_value_heads": 2, "num_experts_per_tok": 9}, "9 experts"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_config(BASE | change)
