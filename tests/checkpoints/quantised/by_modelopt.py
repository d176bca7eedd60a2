"""Fixtures that NVIDIA's Model Optimizer calibrates, quantises and exports."""

import copy

import modelopt.torch.quantization as mtq
import plain
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

BLOCK = 32


def modelopt_nvfp4(written):
    """Layer 0's attention is excluded."""
    excluded = {"quantizer_name": "*layers.0.self_attn*", "enable": False}
    return round_trip(written, plain.llama(), mtq.NVFP4_DEFAULT_CFG, [excluded])


def modelopt_fp8(written):
    return round_trip(written, plain.qwen2(), mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])


def modelopt_mixed_qwen3_moe(written):
    """Experts in NVFP4; q, k and v in FP8 by channel; and o in FP8 by block."""
    rules = []
    for pattern, recipe in [
        ("*self_attn.[qkv]_proj.", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        ("*self_attn.o_proj.", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
    ]:
        for rule in copy.deepcopy(recipe["quant_cfg"]):
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules.append(rule | {"quantizer_name": pattern + rule["quantizer_name"][1:]})
    [in_blocks] = (rule for rule in rules if rule["quantizer_name"].endswith("o_proj.weight_quantizer"))
    in_blocks["cfg"]["block_sizes"] = {-1: BLOCK, -2: BLOCK}
    return round_trip(written, plain.qwen3_moe(), mtq.W4A16_NVFP4_CFG, rules)


def round_trip(written, config, recipe, more_rules):
    model = plain.random_model(copy.deepcopy(config), torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    recipe = recipe | {"quant_cfg": [*recipe["quant_cfg"], *more_rules]}
    mtq.quantize(model, recipe, lambda model: model(torch.randint(3, plain.VOCAB, (4, 64))))
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=written)
    return config, read(load_file(written / "model.safetensors"))


def read(tensors):
    for module in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        codes, scale = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_scale")
        if codes.dtype == torch.uint8:
            stored = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            second = tensors.pop(f"{module}.weight_scale_2")
            weight = stored.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        elif scale.ndim > 1:
            stored = FP8QTensor(codes.shape, torch.float32, codes)
            weight = stored.dequantize(scale=scale.squeeze(), block_sizes={-1: BLOCK, -2: BLOCK})
        else:
            weight = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
        tensors[f"{module}.weight"] = weight
    return {key: tensor for key, tensor in tensors.items() if not key.endswith("_scale")}
