"""Random LoRA adapters, made, saved and run by peft."""

import copy

import peft
import torch

from jaxserve import LoRARequest
from tests.reference import Reference


def save_adapter(base, folder, seed=0, **settings):
    """Returns the request for it, and the model that it makes of `base`."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, str(folder)), Reference(model)
