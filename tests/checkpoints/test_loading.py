import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, EngineArgs, StartupError
from jaxserve.checkpoints import loading
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, GPU, Backend
from jaxserve.models.flops import weights_of
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.engines import TINY, greedy

pytestmark = pytest.mark.usefixtures("quick_cores")
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, *, defaults=CPU, **options):
    files, args = ModelFiles.find(str(folder)), EngineArgs(str(folder), dtype="float32", **options)
    blueprint = Blueprint.read(args, files)
    tensors = open_tensors(files, blueprint.family)
    model = blueprint.knowing(tensors).build(
        make_mesh(jax.devices()[: args.tensor_parallel_size]), Backend.of(defaults)
    )
    loading.load_weights(model, tensors, lambda _: None)
    return model


@pytest.mark.parametrize("whole_experts", [False, True])
def test_weights_that_are_sent_piece_by_piece_as_to_a_gpu_arrive_the_same(whole_experts, monkeypatch):
    folder = Path(__file__).parent / "quantised/ct-int4-qwen3-next"
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": whole_experts}
    in_place = load(folder, **options)
    monkeypatch.setattr(loading, "_TASK_BYTES", 1)
    sent = load(folder, defaults=GPU, **options)
    got, expected = (np.concatenate([np.ravel(array) for array in weights_of(model)]) for model in (sent, in_place))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lacks tensors {NORM}"),
        ({"model.extra": np.zeros(1, np.float32)}, "unexpected tensors 'model.extra'"),
        ({NORM: np.zeros(5, np.float32)}, rf"misshapen tensors {NORM} \(\[5\], not \[48\]\)"),
        ({NORM: np.zeros(48, np.int8)}, rf"mistyped tensors {NORM} \(I8"),
    ],
)
def test_every_tensor_is_accounted_for(folder, change, message):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_file_is_refused_by_name(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
        load(folder)


def test_the_index_decides_between_shards_that_hold_the_same_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({NORM: tensors[NORM] + 1, "leftover": tensors[NORM]}, folder / "a.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors") | {NORM: "a.safetensors"}}
    (folder / "model.safetensors.index.json").write_text("\ufeff" + json.dumps(index, indent=1), newline="\r\n")
    np.testing.assert_array_equal(load(folder).final_norm.scale[0], tensors[NORM] + 1)


@pytest.mark.parametrize(
    ("shard", "message"), [("../other.safetensors", "outside its folder"), ("gone", "has no gone")]
)
def test_an_index_that_names_a_missing_or_foreign_file_is_refused(folder, shard, message):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_pickled_checkpoint_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="must be in the safetensors format"):
        load(folder)


def test_an_unknown_architecture_is_refused_by_name_and_its_code_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    own_code = {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}
    edit(folder / "config.json", architectures=["OtterForCausalLM"], model_type="otter", auto_map=own_code)
    edit(folder / "tokenizer_config.json", auto_map=own_code, tokenizer_class="Tokenizer")
    with pytest.raises(StartupError, match="OtterForCausalLM"):
        LLM(folder, **TINY)
    assert not (folder / "ran").exists()


def test_a_head_of_its_own_is_used_although_the_config_says_tied(folder, tiny_reference):
    edit(folder / "config.json", tie_word_embeddings=True)
    edit(folder / "generation_config.json", top_k=1)
    with LLM(folder, **TINY) as llm:
        tiny_reference.assert_greedy(llm.generate("the fox", greedy())[0])
        tiny_reference.assert_greedy(llm.generate("the fox")[0])  # By the default from generation_config.json.


def test_random_weights_run_from_a_config_alone(folder):
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    with LLM(folder, **TINY, load_format="dummy", skip_tokenizer_init=True) as llm:
        assert len(llm.generate([5, 6], greedy(3))[0].outputs[0].token_ids) == 3
        with pytest.raises(ValueError, match="needs a tokenizer"):
            llm.generate("text")


def test_a_whole_file_wins_over_a_stale_index(folder, tiny_reference):
    stale = dict.fromkeys(load_file(folder / "model.safetensors"), "model-00001-of-00002.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    with LLM(folder, **TINY) as llm:
        tiny_reference.assert_greedy(*llm.generate([5, 6], greedy(3)))
