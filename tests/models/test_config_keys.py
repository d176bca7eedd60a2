"""No setting in config.json that would change a model's numbers is ignored."""

import dataclasses
import re

import pytest
import transformers as hf

from jaxserve import StartupError
from jaxserve.models import FAMILIES, read_config
from jaxserve.models.config import Fields
from jaxserve.models.config_keys import IDLE_VALUES
from tests.models.tiny_families import CONFIGS, WITH_SIGHT
from tests.tiny_vision import FAMILIES as SEEING

# They serve training, transformers' own machinery or the tokenizer, or `Rope` reads them by itself.
HARMLESS = re.compile(
    r"dropout|pdrop|initializer_range|use_cache|_token_id|router_(aux_loss_coef|jitter_noise)|output_router_logits|"
    r"pretraining_tp|^summary_|reorder_and_upcast_attn|rope_parameters|original_max_position_embeddings"
)
ADD_TENSORS = {"add_cross_attention"}
# Nemotron-H's first weights, transformers' choice of kernels and precision, and its MTP layers, which are not loaded.
OF_NEMOTRON = re.compile(
    r"time_step_(min|max|floor)|rescale_prenorm|use_mamba_kernels|chunk_size|_overlap|ssm_cache_dtype|residual_in_fp32|"
    r"^expand$|mamba_proj_bias|^mtp_|num_nextn|num_logits_to_keep"
)


def config_of(family):
    return CONFIGS[family]().to_dict()


@pytest.mark.parametrize("family", CONFIGS)
def test_every_setting_that_transformers_has_is_read_refused_or_harmless(family):
    theirs = CONFIGS[family]()
    ours, _ = read_config(theirs.to_dict())
    fields = Fields(ours.DEFAULTS | theirs.to_dict())
    ours.read_config(fields)
    common = {field.name for field in dataclasses.fields(hf.PreTrainedConfig)}
    unread = {field.name for field in dataclasses.fields(theirs)} - common - fields.read - IDLE_VALUES.keys()
    in_use = {name for name in unread - ADD_TENSORS if getattr(theirs, name) is not None}
    if family == "nemotron-h":
        in_use = {name for name in in_use if not OF_NEMOTRON.search(name)}
    assert {name for name in in_use if not HARMLESS.search(name)} == set()


def test_every_family_is_in_the_grid():
    seeing = [make_config().text_config.to_dict() for make_config, _ in SEEING.values()]
    assert {read_config(config)[0] for config in [*map(config_of, CONFIGS), *seeing]} == set(FAMILIES)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llama", {"residual_multiplier": 0.22}, "residual_multiplier"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "rope_parameters.llama_4_scaling_beta"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0}}, "rope_scaling.alpha"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3-moe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("glm4.5", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4.5", {"n_group": 5}, "n_group"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"beta": 2}}}, "sliding_attention.beta"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"6": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": {n: {"sliding_window": 4} for n in "136"}}, "sliding_window"),
        ("minimax-m2", {"layernorm_mlp_beta": 3.5}, "layernorm_mlp_beta"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, change, named):
    with pytest.raises(StartupError, match=named):
        read_config(config_of(family) | change)


def test_so_is_one_within_or_beside_the_text_config_and_so_is_an_unknown_text_model():
    config = WITH_SIGHT["ministral3"]().to_dict()
    text = config["text_config"]
    with pytest.raises(StartupError, match="attention_chunk_size"):
        read_config(config | {"text_config": text | {"attention_chunk_size": 64}})
    with pytest.raises(StartupError, match="is_causal"):
        read_config(config | {"is_causal": False})
    with pytest.raises(StartupError, match="mistral4"):
        read_config(config | {"text_config": text | {"model_type": "mistral4"}})


def test_a_setting_that_does_nothing_and_a_tools_own_key_are_let_through():
    config = config_of("llama")
    assert read_config(config | IDLE_VALUES | {"unsloth_version": "2025.3"}) == read_config(config)
    assert read_config(config | dict.fromkeys(IDLE_VALUES)) == read_config(config)


def test_yarns_attn_factor_scales_its_magnitude():
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}  # It undoes YaRN's own 1.1386.
    _, config = read_config(config_of("qwen3") | {"rope_scaling": yarn})
    assert config.rope.magnitude == pytest.approx(1)
