"""Towers beside the engine's other features, and in the forms in which checkpoints come."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxserve import EngineArgs
from jaxserve.cli import main
from jaxserve.files import adapter_files
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Adapter
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.training import load_model, save_checkpoint
from tests.adapters import save_adapter
from tests.models.encoders.bare_core import start
from tests.models.towers.seeing import BareCore, assert_as_in_transformers, expected_logprobs, picture, text
from tests.tiny_vision import TOWERS, save_tiny_vision

pytestmark = pytest.mark.usefixtures("quick_cores")
exhaustive = pytest.mark.exhaustive
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 4}


def assert_sees(model, device, **options):
    prompts = [[text(9), picture(device, 5, 7), text(5)], [picture(device, 3, 2, seed=1), text(20)]]
    assert_as_in_transformers(model, prompts, BareCore(device).run(prompts, **options))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def patch_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen2.5-vl", "draft_model"),
        pytest.param("qwen3.5", "draft_model", marks=exhaustive),
        pytest.param("qwen3.5", "ngram", marks=exhaustive),
        pytest.param("gemma3", "draft_model", marks=exhaustive),
    ],
)
def test_drafts_and_an_adapter_change_nothing_about_pictures(family, method, tmp_path):
    model = save_tiny_vision(family, tmp_path / "model")
    request, adapted = save_adapter(model, tmp_path / "lora", target_modules=r".*language_model.*(q|v|down)_proj")
    drafts = {"method": method, "num_speculative_tokens": 2}
    drafts |= {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(tmp_path / "model")}
    device = start(tmp_path / "model", speculative_config=drafts, enable_lora=True, max_lora_rank=4, **OPTIONS)
    adapter = Adapter(name="", folder=request.lora_path, stamp=adapter_files.stamp(request.lora_path))
    prompts = [[text(30), picture(device, 5, 7), text(25, seed=1)], [picture(device, 3, 2, seed=1), text(60)]]
    core = BareCore(device)
    assert_as_in_transformers(model, prompts, core.run(prompts, max_tokens=16))
    assert_as_in_transformers(
        adapted.model, prompts, core.run(prompts, max_tokens=16, adapter=adapter, cache_scope=b"1")
    )
    assert core.drafts > 0
    assert core.pictures_encoded == 2


def test_a_limit_of_none_opens_no_tensor_of_the_tower_and_nor_does_a_tower_that_cannot_be_served(tmp_path, caplog):
    save_tiny_vision("mistral3", tmp_path)
    files = ModelFiles.find(str(tmp_path))

    def tower_tensors(**options):
        blueprint = Blueprint.read(EngineArgs(str(tmp_path), **options), files)
        blueprint.log_what_is_not_used(files)
        return [name for name in blueprint.open_tensors() if not name.startswith(("model.", "lm_head."))]

    assert tower_tensors()
    assert not tower_tensors(limit_mm_per_prompt={"image": 0})
    patch_config(tmp_path, vision_feature_layer=-2)
    assert not tower_tensors()
    assert "takes no pictures. In config.json, vision_feature_layer is -2" in caplog.text


def test_a_checkpoint_that_was_stripped_of_its_tower_serves_text(tmp_path):
    model = save_tiny_vision("mistral3", tmp_path)
    rewrite(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "language_model" in name})
    device = start(tmp_path, **OPTIONS)
    assert device.ready.info.max_picture_tokens == 0
    assert_as_in_transformers(model, [[text(5)]], BareCore(device).run([[text(5)]]))


@pytest.mark.parametrize("quantised", ["language_model", pytest.param("", marks=exhaustive, id="tower-too")])
def test_a_quantised_checkpoint_says_by_its_tensors_whether_the_tower_is_quantised(quantised, tmp_path):
    model = save_tiny_vision("mistral3", tmp_path)

    def in_fp8(tensors):
        for name in [name for name in tensors if name.startswith(quantised) and name.endswith("_proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.ones(())
        return tensors

    rewrite(tmp_path, in_fp8)
    patch_config(tmp_path, quantization_config={"quant_method": "fp8"})
    for name, weight in model.named_parameters():
        if quantised in name and name.endswith("_proj.weight"):
            weight.data = weight.data.to(torch.float8_e4m3fn).float()
    assert_sees(model, start(tmp_path, **OPTIONS))


@pytest.mark.parametrize(
    ("family", "as_published"),
    [
        ("qwen3-vl-moe", lambda name, tensor: (name, tensor.mT.contiguous() if ".experts." in name else tensor)),
        ("gemma3", lambda name, tensor: (name.replace("vision_tower.", "vision_tower.vision_model."), tensor)),
    ],
)
def test_a_published_checkpoints_tensors_are_those_that_transformers_now_saves(family, as_published, tmp_path):
    save_tiny_vision(family, tmp_path)

    def read():
        tensors = Blueprint.read(EngineArgs(str(tmp_path)), ModelFiles.find(str(tmp_path))).open_tensors()
        return {name: (tensor.shape, tensor.read().tobytes()) for name, tensor in tensors.items()}

    expected = read()
    rewrite(tmp_path, lambda tensors: dict(as_published(*each) for each in tensors.items()))
    assert read() == expected


def test_the_flat_config_that_qwen_2_5_vl_was_published_with_means_the_same(tmp_path):
    TOWERS["qwen2.5-vl"][0]().save_pretrained(tmp_path)
    patch_config(tmp_path, architectures=["Qwen2_5_VLForConditionalGeneration"])

    def read():
        return Blueprint.read(EngineArgs(str(tmp_path)), ModelFiles.find(str(tmp_path))).config

    expected = read()
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    rope = text_config.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text_config | {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    patch_config(tmp_path, text_config=None, **flat)
    assert read() == expected
    assert expected.tower.rope_axes == (0, 1, 1, 2)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=exhaustive)])
def test_in_16_bits_a_tower_is_near_transformers_and_gives_the_same_bits_in_any_step(dtype, tmp_path):
    model = save_tiny_vision("qwen2.5-vl", tmp_path)
    device = start(tmp_path, **OPTIONS | {"dtype": dtype})
    prompt = [text(9), picture(device, 9, 11), text(5)]
    [alone] = BareCore(device).run([prompt], scores_prompts=True)
    errors = expected_logprobs(model, prompt, alone.tokens) - (alone.prompt_logprobs + alone.logprobs)
    assert abs(errors).mean() < 0.05
    core = BareCore(device)
    core.scheduler.max_step_tokens = 7
    _, in_a_crowd = core.run([[picture(device, 4, 3, seed=1)], prompt], scores_prompts=True)
    assert in_a_crowd == alone or not device.ready.info.has_equal_bits


def test_a_tower_comes_through_convert(tmp_path):
    model = save_tiny_vision("smolvlm", tmp_path / "model")
    assert main(["convert", str(tmp_path / "model"), str(tmp_path / "converted")]) == 0
    assert (tmp_path / "converted/preprocessor_config.json").exists()
    assert_sees(model, start(tmp_path / "converted", **OPTIONS))


@exhaustive
def test_a_tower_comes_through_a_trainer_unchanged(tmp_path):
    model = save_tiny_vision("gemma4-small", tmp_path / "model")
    trained = load_model(str(tmp_path / "model"), dtype="float32")
    save_checkpoint(trained, tmp_path / "saved")
    device = start(tmp_path / "saved", **OPTIONS)
    device.weights.stage(trained)
    device.weights.commit()
    assert_sees(model, device)
