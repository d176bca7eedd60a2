"""Write w8a8.safetensors: some inputs, and what compressed-tensors makes of them in one module of each W8A8 fixture."""

import json

import by_compressed_tensors
import plain
import torch
from compressed_tensors.quantization import QuantizationConfig, forward_quantize
from safetensors.torch import load_file, save_file

MODULE = "model.layers.1.mlp.down_proj"


def product(name, inputs):
    folder = plain.HERE / name
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    [scheme] = config.config_groups.values()
    module = torch.nn.Module()
    module.quantization_status = None
    if not scheme.input_activations.dynamic:
        module.input_scale = load_file(folder / "model.safetensors")[f"{MODULE}.input_scale"].float()
    rounded = forward_quantize(module, inputs[None], "input", scheme.input_activations)[0]
    return rounded @ by_compressed_tensors.read(folder)[f"{MODULE}.weight"].T


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = torch.randn(8, 192) * torch.logspace(-2, 1.3, 8)[:, None]  # The last rows saturate a static scale.
    products = {name: product(name, inputs) for name in ("ct-w8a8", "ct-fp8-tensor", "ct-fp8-channel", "ct-fp8-block")}
    save_file({"inputs": inputs} | products, plain.HERE / "w8a8.safetensors")
