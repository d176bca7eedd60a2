"""Fixtures whose matrices compressed-tensors quantises and packs."""

import json

import compressed_tensors
import plain
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextMLP

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int"}
FP8 = {"num_bits": 8, "type": "float"}
FP8_PER_TENSOR = FP8 | {"strategy": "tensor"}
NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
}


def ct_int4(written):
    ignore = ["lm_head", "model.layers.0.self_attn.k_proj", r"re:.*layers\.1\.mlp\.down_proj$"]
    return round_trip(written, plain.llama(), INT4, ignore=ignore, keep_patterns=True)


def ct_int4_asym(written):
    return round_trip(written, plain.qwen2(), INT4 | {"symmetric": False, "group_size": 64})


def ct_int4_actorder(written):
    return round_trip(written, plain.llama(), INT4 | {"symmetric": False, "actorder": "group"})


def ct_w8a16(written):
    return round_trip(written, plain.llama(tie_word_embeddings=True), INT8 | {"strategy": "channel"})


def ct_w8a8(written):
    inputs = INT8 | {"strategy": "tensor"}
    return round_trip(written, plain.qwen2(), INT8 | {"strategy": "channel"}, inputs=inputs)


def ct_fp8_channel(written):
    config = plain.llama(tie_word_embeddings=True)
    inputs = FP8 | {"strategy": "token", "dynamic": True}
    return round_trip(written, config, FP8 | {"strategy": "channel"}, inputs=inputs)


def ct_fp8_tensor(written):
    return round_trip(written, plain.llama(), FP8_PER_TENSOR, inputs=FP8_PER_TENSOR, cache=FP8_PER_TENSOR)


def ct_fp8_block(written):
    """Tiles that are not square, so that their two sides cannot be swapped unnoticed."""
    config = plain.llama(tie_word_embeddings=True)
    weights = FP8 | {"strategy": "block", "block_structure": [32, 64]}
    inputs = FP8 | {"strategy": "group", "group_size": 64, "dynamic": True}
    return round_trip(written, config, weights, inputs=inputs)


def ct_nvfp4(written):
    """Each of q, k and v has a global scale of its own."""
    return round_trip(written, plain.llama(), NVFP4, inputs=NVFP4 | {"dynamic": "local"})


def ct_nvfp4a16_qwen3_moe(written):
    config = plain.qwen3_moe()
    write(written, with_separate_experts(config), NVFP4, ignore=["lm_head", "re:.*mlp.gate$"])
    return config, read(written)


def ct_int4_qwen3_next(written):
    config = plain.qwen3_next()
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*mlp.shared_expert_gate$", "re:.*linear_attn.*"]
    write(written, with_separate_experts(config), INT4, ignore=ignore)
    return config, read(written)


def with_separate_experts(config):
    """transformers fuses the experts in memory. Published checkpoints were made from one Linear for each matrix."""
    model = plain.random_model(config, torch.bfloat16)
    for layer in model.model.layers:
        fused, router = layer.mlp.experts, layer.mlp.gate
        layer.mlp.gate = torch.nn.Linear(config.hidden_size, config.num_experts, bias=False)
        layer.mlp.gate.weight = router.weight
        layer.mlp.experts = torch.nn.ModuleList()
        for gate_up, down in zip(fused.gate_up_proj.data, fused.down_proj.data, strict=True):
            expert = Qwen3NextMLP(config, intermediate_size=config.moe_intermediate_size)
            expert.gate_proj.weight.data, expert.up_proj.weight.data = (half.clone() for half in gate_up.chunk(2))
            expert.down_proj.weight.data = down.clone()
            layer.mlp.experts.append(expert)
    return model


def fp8_tensor(written):
    """AutoFP8's layout: float32 scales of no dimensions."""
    config = plain.llama()
    write(written, plain.random_model(config, torch.bfloat16), FP8_PER_TENSOR, inputs=FP8_PER_TENSOR)
    tensors = {
        key: widen(tensor).squeeze() if key.endswith("_scale") else tensor
        for key, tensor in load_file(written / "model.safetensors").items()
    }
    rewrite(written, tensors, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]})

    tensors = load_file(written / "model.safetensors")
    for module in modules_with(tensors, "weight_scale"):
        stored = {"weight": tensors[f"{module}.weight"], "weight_scale_inv": tensors.pop(f"{module}.weight_scale")}
        tensors |= Fp8Dequantize(None).convert(stored, full_layer_name=f"{module}.weight")
        del tensors[f"{module}.input_scale"]
    return config, tensors


def fp8_block(written):
    """DeepSeek's and Qwen's layout. transformers' dequantiser misplaces partial tiles, so it is not the reader."""
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer  # Not in 0.13.

    config = plain.llama()
    weights = FP8 | {"strategy": "block", "block_structure": [128, 128]}
    write(written, plain.random_model(config, torch.bfloat16), weights)
    tensors = load_file(written / "model.safetensors")
    for module in modules_with(tensors, "weight_scale"):
        tensors[f"{module}.weight_scale_inv"] = widen(tensors.pop(f"{module}.weight_scale"))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    rewrite(written, tensors, settings)

    reader = FP8BlockDequantizer.from_pretrained(written, dtype=torch.float32)
    return config, reader.validate(load_file(written / "model.safetensors"))


def mxfp4_gpt_oss(written):
    """Every byte is a valid pair of FP4 values, so random bytes need no packer."""
    config = plain.gpt_oss()
    model = plain.random_model(config, torch.bfloat16)
    model.save_pretrained(written)
    tensors = model.state_dict()
    matrices = [key for key in tensors if key.endswith("_proj")]
    for key in matrices:
        num_experts, num_inputs, num_outputs = tensors.pop(key).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(127 - 6, 127 - 3, shape, dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(written, tensors, transformers.Mxfp4Config(modules_to_not_convert=skipped).to_dict())

    tensors = load_file(written / "model.safetensors")
    for key in matrices:
        blocks, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        tensors[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return config, tensors


def round_trip(written, config, weights, **options):
    write(written, plain.random_model(config, torch.bfloat16), weights, **options)
    return config, read(written)


def write(written, model, weights, *, inputs=None, cache=None, ignore=("lm_head",), keep_patterns=False):
    model.save_pretrained(written)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": group}, ignore=list(ignore), kv_cache_scheme=cache)
    )
    orders = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_g_idx"):
            # Matrices that read the same activations share an order.
            parent, _, matrix = name.rpartition(".")
            shuffled = torch.randperm(module.in_features) // weights["group_size"]
            module.weight_g_idx.data.copy_(orders.setdefault((parent, matrix in ("o_proj", "down_proj")), shuffled))
        if hasattr(module, "weight_scale"):
            choose_scales(module)
        for scale in ("input_scale", "input_global_scale", "k_scale", "v_scale"):
            if hasattr(module, scale):
                getattr(module, scale).data.uniform_(0.02, 0.06)

    compressor = ModelCompressor.from_pretrained_model(model)
    if keep_patterns:  # The library otherwise expands them to names.
        compressor.quantization_config.ignore = list(ignore)
    compressor.compress_model(model)
    tensors = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    save_file(tensors, written / "model.safetensors", metadata={"format": "pt"})
    compressor.update_config(written)


def choose_scales(module):
    """Set each scale from the range of the weights that it covers."""
    settings = module.quantization_scheme.weights
    weight = module.weight.data
    if hasattr(module, "weight_g_idx"):
        weight = weight[:, module.weight_g_idx.argsort()]
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, settings.group_size),
        "tensor_group": (1, settings.group_size),
        "block": settings.block_structure,
    }[settings.strategy]
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.data.copy_(generate_gparam(low.min().float(), high.max().float()))
    scale, zero_point = calculate_qparams(low, high, settings, global_scale)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    if not settings.symmetric:
        module.weight_zero_point.data.copy_(zero_point)


def read(written):
    """Dequantise the files. Scales are widened first, since the library multiplies in their dtype."""
    config = QuantizationConfig.model_validate(json.loads((written / "config.json").read_text())["quantization_config"])
    (scheme,) = config.config_groups.values()
    tensors = load_file(written / "model.safetensors")
    for module in modules_with(tensors, "weight_scale"):
        stored = {
            key.rpartition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(f"{module}.weight")
        }
        stored["weight_scale"] = stored["weight_scale"].float()
        if compressed_tensors.__version__.startswith("0.13."):
            weight = BaseCompressor.load_from_registry(config.format).decompress_weight(stored, scheme.weights)
        elif "weight_global_scale" in stored:  # For these, `decompress` would round to bfloat16.
            rows, columns = stored["weight_packed"].shape
            weight = compressed_tensors.quantization.dequantize(
                compressed_tensors.compressors.unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * columns),
                stored["weight_scale"],
                args=scheme.weights,
                global_scale=stored["weight_global_scale"],
                dtype=torch.float32,
            )
        else:
            weight = BaseCompressor.get_value_from_registry(config.format).decompress(stored, scheme)["weight"]
        assert weight.dtype == torch.float32
        tensors[f"{module}.weight"] = weight
    return {key: tensor for key, tensor in tensors.items() if not key.endswith("_scale")}


def widen(scales):
    """Give float32 scales that no 16-bit type holds exactly."""
    return scales.float() * torch.empty(scales.shape).uniform_(0.9, 1.1)


def rewrite(written, tensors, quantization_config):
    save_file(tensors, written / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((written / "config.json").read_text()) | {"quantization_config": quantization_config}
    (written / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def modules_with(tensors, suffix):
    return [key.rpartition(".")[0] for key in tensors if key.endswith(f".{suffix}")]
