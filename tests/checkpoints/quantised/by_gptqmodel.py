"""Fixtures that gptqmodel calibrates, quantises, saves and loads again."""

import os
import tempfile

import plain
import tokenizers
import torch
import transformers
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import load_file

os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # Pack with torch, and compile nothing.
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # On two cores, its default is fewer than it needs.
AWQ = {"quant_method": "awq", "format": "gemm", "bits": 4, "sym": False}


def awq(written):
    return round_trip(written, plain.qwen2(), **AWQ, group_size=32)


def gptq_int4(written):
    return round_trip(written, plain.qwen2(), bits=4, group_size=32, sym=True, desc_act=False)


def gptq_int4_actorder(written):
    return round_trip(written, plain.llama(), bits=4, group_size=32, sym=False, desc_act=True)


def gptq_int8(written):
    return round_trip(written, plain.llama(), bits=8, group_size=64, sym=False, desc_act=False)


def gptq_v2(written):
    return round_trip(written, plain.llama(), bits=4, group_size=-1, sym=False, act_group_aware=False, format="gptq_v2")


def gptq_qwen3_moe(written):
    return round_trip(written, plain.qwen3_moe(), bits=4, group_size=32, sym=True, desc_act=False)


def round_trip(written, config, **settings):
    is_awq = settings.get("quant_method") == "awq"
    backend = BACKEND.AWQ_TORCH if is_awq else BACKEND.GPTQ_TORCH
    calibration = [
        {"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in torch.randint(3, plain.VOCAB, (8, 128)).tolist()
    ]
    with tempfile.TemporaryDirectory() as source:
        plain.random_model(config, torch.float16).save_pretrained(source)
        placeholder_tokenizer().save_pretrained(source)
        model = GPTQModel.load(
            source, QuantizeConfig(device="cpu", offload_to_disk=False, **settings), dtype=torch.float16
        )
        model.quantize(calibration, backend=backend)
        model.save(str(written))

    tensors = load_file(written / "model.safetensors")
    model = GPTQModel.load(str(written), device="cpu", backend=backend, dtype=torch.float16).model
    for name, module in model.named_modules():
        if not isinstance(module, BaseQuantLinear):
            continue
        module.scales = module.scales.float()  # The library multiplies in the scales' dtype.
        if is_awq:
            weight = dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size)
        else:
            weight = module.dequantize_weight()
        assert weight.dtype == torch.float32
        tensors[f"{name}.weight"] = weight.T.contiguous()
    packed = ("qweight", "qzeros", "scales", "g_idx")
    return config, {key: tensor for key, tensor in tensors.items() if not key.endswith(packed)}


def placeholder_tokenizer():
    """gptqmodel loads no model without a tokenizer."""
    words = tokenizers.models.WordLevel({str(token): token for token in range(plain.VOCAB)}, unk_token="0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
