"""A tiny random checkpoint of each family, saved by transformers itself."""

from functools import partial

import transformers as hf

from tests.tiny_model import VOCAB_SIZE, randomised

# Two KV heads are fewer than four devices, and neither 6 heads nor 70 rows divide among them.
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MAMBA = {
    "layers_block_type": ["linear_attention", "moe", "linear_attention", "moe", "full_attention", "mlp"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 30,
    "moe_latent_size": 20,
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32, "factor": 8.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 16.0, "original_max_position_embeddings": 32}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 22}
_MINISTRAL3_YARN = _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
_OLMO3_ROPES = {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0}}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_SIGHT = {"hidden_size": 16, "intermediate_size": 16}


def _sized(config_class, **changes):
    return config_class(**_SIZES | changes)


def _gemma3(**changes):
    mixers = ["sliding_attention", "sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
    sizes = {"num_hidden_layers": 7, "layer_types": mixers, "sliding_window": 20, "query_pre_attn_scalar": 40}
    return _sized(hf.Gemma3TextConfig, rope_parameters=_GEMMA3_ROPES, **sizes | changes)


def _gemma4(config_class=hf.Gemma4TextConfig, **changes):
    mixers = ["sliding_attention", "full_attention"] * 2
    sizes = {"num_hidden_layers": 4, "layer_types": mixers, "sliding_window": 20, "global_head_dim": 32}
    return _sized(config_class, final_logit_softcapping=9.0, **sizes | changes)


def _gemma4_small():
    """Two layers of each type write, of which the later one lends."""
    return _gemma4(
        num_hidden_layers=7,
        layer_types=["sliding_attention", "full_attention"] * 2 + ["sliding_attention"] * 2 + ["full_attention"],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=10,
        vocab_size_per_layer_input=VOCAB_SIZE,
    )


def _deepseek_v3(**changes):
    latent = {"q_lora_rank": 24, "kv_lora_rank": 40, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    yarn |= {"mscale": 0.7, "mscale_all_dim": 1.3, "rope_theta": 100.0}
    sizes = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 6, "head_dim": 8}
    sizes |= {"rope_parameters": yarn, "rms_norm_eps": 0.01}
    return _sized(hf.DeepseekV3Config, **latent | sizes | GROUPED_EXPERTS | changes)


def _qwen35_moe():
    sizes = _SIZES | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 30}
    return hf.Qwen3_5MoeTextConfig(**{key: value for key, value in sizes.items() if key != "intermediate_size"})


CONFIGS = {
    "llama": partial(_sized, hf.LlamaConfig, rope_parameters={"rope_type": "llama3", "rope_theta": 1e4, **_LLAMA3}),
    "mistral": partial(_sized, hf.MistralConfig, sliding_window=20),
    "qwen2": partial(
        _sized, hf.Qwen2Config, rope_parameters=_YARN, use_sliding_window=True, sliding_window=20, max_window_layers=1
    ),
    "qwen3": partial(_sized, hf.Qwen3Config, tie_word_embeddings=True),
    "glm": partial(_sized, hf.GlmConfig),
    "glm4": partial(_sized, hf.Glm4Config),
    "gemma2": partial(
        _sized,
        hf.Gemma2Config,
        sliding_window=20,
        query_pre_attn_scalar=10,
        attn_logit_softcapping=5.0,
        final_logit_softcapping=9.0,
    ),
    "gemma3": _gemma3,
    "phi3": partial(_sized, hf.Phi3Config, head_dim=8, sliding_window=37, partial_rotary_factor=0.75),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=VOCAB_SIZE, n_embd=48, n_head=6, n_layer=2, n_positions=511, scale_attn_by_inverse_layer_idx=True
    ),
    "mixtral": partial(_sized, hf.MixtralConfig, num_local_experts=4),
    "qwen3-moe": partial(_sized, hf.Qwen3MoeConfig, num_hidden_layers=3, mlp_only_layers=[0], **_EXPERTS),
    "gpt-oss": partial(_sized, hf.GptOssConfig, num_local_experts=8, sliding_window=20, rope_parameters=_YARN),
    "qwen3-next": partial(_sized, hf.Qwen3NextConfig, shared_expert_intermediate_size=30, **_HYBRID | _EXPERTS),
    "qwen3.5": partial(_sized, hf.Qwen3_5TextConfig, **_HYBRID),
    "qwen3.5-moe": _qwen35_moe,
    "deepseek-v3": _deepseek_v3,
    "glm4.5": partial(
        _sized, hf.Glm4MoeConfig, num_hidden_layers=3, attention_bias=True, use_qk_norm=True, **GROUPED_EXPERTS
    ),
    "gemma4": _gemma4_small,
    "gemma4-moe": partial(_gemma4, **_GEMMA4_LARGE | _GEMMA4_EXPERTS, hidden_size_per_layer_input=0),
    "gemma4-unified": partial(_gemma4, hf.Gemma4UnifiedTextConfig, **_GEMMA4_LARGE),
    "minimax-m2": partial(_sized, hf.MiniMaxM2Config, num_local_experts=8, num_experts_per_tok=3, rotary_dim=8),
    "ministral": partial(
        _sized, hf.MinistralConfig, sliding_window=20, layer_types=["full_attention", "sliding_attention"]
    ),
    "ministral3": partial(_sized, hf.Ministral3Config, rope_parameters=_MINISTRAL3_YARN),
    "granite": partial(_sized, hf.GraniteConfig, **GRANITE_SCALES),
    "granite-moe": partial(_sized, hf.GraniteMoeConfig, **GRANITE_SCALES),
    "olmo2": partial(_sized, hf.Olmo2Config),
    "olmo3": partial(_sized, hf.Olmo3Config, num_hidden_layers=4, sliding_window=20, rope_parameters=_OLMO3_ROPES),
    "smollm3": partial(_sized, hf.SmolLM3Config, num_hidden_layers=5),
    "nemotron-h": partial(_sized, hf.NemotronHConfig, num_hidden_layers=None, **_MAMBA | GROUPED_EXPERTS),
}
# As these are published: with a part for pictures, which is not loaded.
WITH_SIGHT = {
    "gemma3": lambda: hf.Gemma3Config(
        text_config=_gemma3(),
        vision_config=_SIGHT | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32},
        mm_tokens_per_image=4,
    ),
    "gemma4": lambda: hf.Gemma4Config(
        text_config=_gemma4_small(),
        vision_config=_SIGHT | {"num_hidden_layers": 1, "position_embedding_size": 4},
        audio_config={"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 16},
    ),
    "ministral3": lambda: hf.Mistral3Config(
        text_config=CONFIGS["ministral3"](),
        vision_config=_SIGHT | {"num_hidden_layers": 1, "num_attention_heads": 1, "model_type": "pixtral"},
        tie_word_embeddings=False,
    ),
    "qwen3.5-moe": lambda: hf.Qwen3_5MoeConfig(
        text_config=_qwen35_moe(), vision_config=_SIGHT | {"depth": 1, "num_heads": 1, "out_hidden_size": 48}
    ),
}


def save_family(config, folder, *, auto=hf.AutoModelForCausalLM, **saving):
    """Returns transformers' model."""
    model = randomised(partial(auto.from_config, attn_implementation="eager", experts_implementation="eager"), config)
    model.save_pretrained(folder, **saving)
    return model
