"""Writes an int4 checkpoint, rounded to nearest. Usage: python -m jaxserve.bench.figures.write_int4 MODEL OUT_DIR

Needs torch and compressed-tensors (tested with 0.21.0), which the project does not install.
"""

import sys

GROUP_SIZE = 64  # SmolLM2-135M has 576 inputs, which the usual 128 does not divide.


def quantise(source: str, out_dir: str) -> None:
    import torch
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, is_module_quantized
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    int4 = quantization.QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP_SIZE, symmetric=False)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=int4)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(is_module_quantized, model.modules()):
        groups = module.weight.data.unflatten(-1, (-1, GROUP_SIZE))
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), int4)
        module.weight_scale.data.copy_(scales)
        module.weight_zero_point.data.copy_(zero_points)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out_dir)
    compressor.update_config(out_dir)
    AutoTokenizer.from_pretrained(source).save_pretrained(out_dir)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    quantise(sys.argv[1], sys.argv[2])
