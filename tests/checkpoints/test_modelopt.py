"""ModelOpt's settings, wherever and however they are spelt. These need no weights."""

import json
import shutil
from pathlib import Path

import pytest

from jaxserve.checkpoints.quantisation import Quantisation
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.runtime.startup.blueprint import Blueprint

FIXTURES = Path(__file__).parent / "quantised"
Q_PROJ = "model.layers.{}.self_attn.q_proj"


def read(folder, beside, within=None, wanted=None):
    (folder / "config.json").write_text(json.dumps({"quantization_config": within}))
    if beside is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    return Quantisation.from_config(ModelFiles(str(folder)).read_config(None), wanted)


def codes(quantisation, *modules):
    schemes = (quantisation(module, keep_unquantised=False) for module in modules)
    return [scheme and scheme.code for scheme in schemes]


@pytest.mark.parametrize("place", ["beside", "within", "nested within", "named within"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("modelopt-nvfp4", [None, "nvfp4", "nvfp4"]), ("modelopt-mixed-qwen3-moe", ["fp8", "fp8", "nvfp4"])],
)
def test_either_file_is_enough(tmp_path, name, expected, place):
    beside = json.loads((FIXTURES / name / "hf_quant_config.json").read_text())
    within = json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
    files = {
        "beside": (beside, None),
        "within": (None, within),
        "nested within": (None, beside | {"quant_method": "modelopt_fp4"}),
        "named within": (beside, {"quant_method": "modelopt_mixed"}),
    }
    quantisation = read(tmp_path, *files[place], wanted="modelopt_fp4")
    assert codes(quantisation, Q_PROJ.format(0), Q_PROJ.format(1), "model.layers.1.mlp.experts.3.up_proj") == expected


def test_an_early_config_is_not_taken_for_compressed_tensors(tmp_path):
    within = json.loads((FIXTURES / "modelopt-fp8/config.json").read_text())["quantization_config"]
    within["quant_library"] = within.pop("quant_method")
    assert codes(read(tmp_path, None, within, wanted="modelopt"), Q_PROJ.format(0)) == ["fp8"]


def test_another_quantiser_in_config_json_wins_over_a_file_left_beside_it(tmp_path):
    quantisation = read(tmp_path, {"quantization": {"quant_algo": "FP8"}}, {"quant_method": "awq"})
    assert codes(quantisation, Q_PROJ.format(0)) == ["int4"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("model.layers.1.self_attn.q_proj", [None, "fp8"]),
        ("model.language_model.layers.1.*", [None, "fp8"]),
        ("model.layers.1*", [None, None]),
        ("self_attn", [None, None]),
        ("model.layers.1", [None, "fp8"]),
        ("model.layers.1.self_attn.q", ["fp8", "fp8"]),
    ],
)
def test_exclude_modules_holds_names_and_wildcards(tmp_path, pattern, expected):
    quantisation = read(tmp_path, {"quantization": {"quant_algo": "fp8", "exclude_modules": [pattern]}})
    assert codes(quantisation, Q_PROJ.format(1), Q_PROJ.format(10)) == expected


def test_a_checkpoint_that_calibrates_only_its_cache_has_plain_weights(tmp_path):
    beside = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert codes(read(tmp_path, beside), Q_PROJ.format(0)) == [None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "W4A16_AWQ"}, "ModelOpt's 'W4A16_AWQ'. Supported: FP8"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": "32"}, "group_size of 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ({"quant_algo": "FP8", "exclude_modules": "lm_head"}, "hf_quant_config.json.*exclude_modules"),
        ({}, "hf_quant_config.json.*quant_algo"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(StartupError, match=message):
        codes(read(tmp_path, {"quantization": settings}), Q_PROJ.format(0))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("model.embed_tokens.weight_scale", "its embedding"),
        ("model.layers.0.mlp.experts.down_proj_weight_scale", "one"),
    ],
)
def test_the_index_shows_modules_that_cannot_be_served_quantised(tmp_path, tensor, message):
    shutil.copy(FIXTURES / "modelopt-nvfp4/config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {tensor: "absent.safetensors"}}))
    with pytest.raises(StartupError, match=f"quantises .*{message}"):
        Blueprint.read(EngineArgs(str(tmp_path)), ModelFiles(str(tmp_path)))
