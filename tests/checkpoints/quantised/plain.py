"""Tiny unquantised models, and the log-probabilities that a fixture records."""

import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
VOCAB = 128
NUM_TOKENS = 24
COMMON = {
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
# 192 is a tile and a half of block FP8.
DENSE = COMMON | {"hidden_size": 128, "intermediate_size": 192}


def llama(**changes):
    return transformers.LlamaConfig(**DENSE | changes)


def qwen2(**changes):
    return transformers.Qwen2Config(**DENSE | changes)


def qwen3_next():
    return transformers.Qwen3NextConfig(
        **COMMON | {"num_hidden_layers": 4},
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        hidden_size=64,
        head_dim=32,
        intermediate_size=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
    )


def qwen3_moe():
    return transformers.Qwen3MoeConfig(
        **COMMON,
        hidden_size=64,
        intermediate_size=64,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    )


def gpt_oss():
    yarn = {"factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    return transformers.GptOssConfig(
        **COMMON,
        hidden_size=64,
        head_dim=32,
        intermediate_size=96,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        rope_parameters={"rope_type": "yarn", "rope_theta": 150000.0, "original_max_position_embeddings": 64} | yarn,
    )


def random_model(config, dtype):
    """Make a model in which no two matrices, rows or groups of 32 inputs have the same range."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape)
        if "norm" in name:
            values = weight + 0.2 * values  # Norms start at 1, or at 0 where they scale by 1 + weight.
        elif weight.ndim == 1 or name.endswith("bias") or "conv1d" in name or "embed_tokens" in name:
            values = 0.3 * values
        else:
            groups = values.unflatten(-1, (-1, 32))
            per_group = (*groups.shape[:-1], 1)
            groups = (groups + 0.4 * torch.randn(per_group)) * spread(per_group)
            values = groups.flatten(-2) * spread((*weight.shape[:-1], 1)) * spread(()) / weight.shape[-1] ** 0.5
        weight.data.copy_(values)
    return model.eval()


def spread(shape):
    return torch.empty(shape).uniform_(0.6, 1.4)


def publish(name, written, config, weights):
    """Copy a checkpoint into the fixture's folder, and record what the dequantised `weights` compute."""
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors"):
        if (written / file).exists():
            shutil.copyfile(written / file, folder / file)

    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict={key: weight.float() for key, weight in weights.items()},
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    token_ids = torch.randint(3, VOCAB, (NUM_TOKENS,))
    with torch.no_grad():
        logprobs = model(token_ids[None], use_cache=False).logits[0].log_softmax(-1)
    assert logprobs.isfinite().all()
    save_file({"token_ids": token_ids.int(), "logprobs": logprobs}, folder / "expected.safetensors")
