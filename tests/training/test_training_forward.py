"""The forward pass that trainers use, against transformers, torch's gradients and the engine."""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from flax import nnx
from safetensors.numpy import load_file

from jaxserve import LLM, StartupError
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.files.model_files import ModelFiles
from jaxserve.models import training_forward
from jaxserve.pallas_kernels.attention import dense
from jaxserve.training import load_model, save_checkpoint
from tests.checkpoints.test_loading import load
from tests.engines import TINY, greedy, random_prompts
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference

QUANTISED = Path(__file__).parents[1] / "checkpoints/quantised"
IN_CI = [("qwen3-next", 4, False)]
OTHERS = [(family, (1, 4)[place % 2], False) for place, family in enumerate(CONFIGS)] + [("gpt-oss", 2, True)]
LAYOUTS = IN_CI + [pytest.param(*layout, marks=pytest.mark.exhaustive) for layout in OTHERS if layout not in IN_CI]


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, dtype="float32")


@pytest.mark.parametrize(("family", "devices", "whole_experts"), LAYOUTS)
def test_logprobs_gradients_and_saved_tensors_match_torch(family, devices, whole_experts, tmp_path, monkeypatch):
    monkeypatch.setattr(training_forward, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(dense, "_QUERIES_AT_ONCE", 35)
    options = {"dtype": "float32", "tensor_parallel_size": devices, "enable_expert_parallel": whole_experts}
    theirs = save_family(CONFIGS[family](), tmp_path / "weights").eval()
    model = load_model(tmp_path / "weights", **options)
    ids = np.array(random_prompts(70, 70))
    is_real = np.arange(1, 70) < np.array([[70], [41]])

    def loss(model):
        logprobs = model.logprobs(ids)
        return -(logprobs * is_real).mean(), logprobs

    gradients, logprobs = nnx.jit(nnx.grad(loss, has_aux=True))(model)

    for row, length in enumerate([70, 41]):  # transformers never sees the padding.
        tokens = torch.tensor(ids[row, :length])
        expected = theirs(tokens[None]).logits[0].log_softmax(-1)[range(length - 1), tokens[1:]]
        np.testing.assert_allclose(logprobs[row, : length - 1], expected.detach(), atol=1e-3)
        (-expected.sum() / is_real.size).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    for buffer in theirs.buffers():  # Such as a router's correction, which has no gradient.
        buffer.zero_()
    theirs.save_pretrained(tmp_path / "gradients")
    # Loaded as weights, they are fused, padded and copied to each device that shares a head.
    expected = nnx.to_flat_state(nnx.state(load_model(tmp_path / "gradients", **options)))
    for (path, want), (_, got) in zip(expected, nnx.to_flat_state(gradients), strict=True):
        np.testing.assert_allclose(got, want, atol=5e-3 * np.abs(want).max() + 1e-7, err_msg=str(path))

    stored = open_tensors(ModelFiles(str(tmp_path / "weights")), type(model))
    save_checkpoint(model, tmp_path / "saved")
    saved = open_tensors(ModelFiles(str(tmp_path / "saved")), type(model))
    assert saved.keys() == stored.keys()
    for name, tensor in saved.items():
        np.testing.assert_array_equal(tensor.read(), stored[name].read(), name)


@pytest.mark.usefixtures("quick_cores")
def test_logits_agree_with_the_engines_logprobs(model, tiny_model):
    with LLM(tiny_model, **TINY) as llm:
        [output] = llm.generate(random_prompts(20), greedy(6, logprobs=5, prompt_logprobs=5))
    [rows] = np.asarray(jax.nn.log_softmax(model([output.prompt_token_ids + output.outputs[0].token_ids])))
    reported = zip(rows[:-1], output.prompt_logprobs[1:] + output.outputs[0].logprobs, strict=True)
    assert max(abs(row[token] - entry.logprob) for row, top in reported for token, entry in top.items()) < 1e-4


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 4, "quantization": "int8"}])
def test_the_state_is_the_engines(tiny_model, options):
    ours, engines = (
        nnx.state(load_model(tiny_model, dtype="float32", **options)),
        nnx.state(load(tiny_model, **options)),
    )
    assert jax.tree.structure(ours) == jax.tree.structure(engines)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(engines), strict=True):
        assert one.sharding == other.sharding
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "devices"), [("gptq-int4-actorder", 2), ("mxfp4-gpt-oss", 1), ("gptq-qwen3-moe", 1)])
def test_a_quantised_model_gives_its_librarys_logprobs(name, devices):
    expected = load_file(QUANTISED / name / "expected.safetensors")
    logits = load_model(QUANTISED / name, dtype="float32", tensor_parallel_size=devices)(expected["token_ids"][None])
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), expected["logprobs"], atol=1e-3)


@pytest.mark.exhaustive
def test_longrope_takes_the_factors_that_the_engine_would(tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 9.0]}
    config = CONFIGS["phi3"](original_max_position_embeddings=32, rope_scaling={"type": "longrope", **factors})
    reference, prompts = Reference(save_family(config, tmp_path)), random_prompts(30)
    [logits] = load_model(tmp_path, dtype="float32", max_model_len=32)(prompts)
    np.testing.assert_allclose(jax.nn.log_softmax(logits), reference.logprobs(*prompts), atol=1e-3)


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [
        ([1, 2], r"as \[batch, length\]"),
        ([[1.0, 2.0]], "must be integers"),
        ([[1, 2], [3]], "Pad them on the right"),
        ([[1, 301]], "holds 301"),
        ([[1, -100]], "holds -100"),
        ([[1] * 513], "the context is 512"),
    ],
)
def test_bad_token_ids_are_refused(model, token_ids, message):
    with pytest.raises(ValueError, match=message):
        model(token_ids)


def test_a_bad_id_that_is_traced_gives_nan_from_there_on(model):
    logprobs = jax.jit(model.logprobs)(np.array([[1, 2, 301, 3], [1, 2, 3, -1]]))
    assert np.isnan(logprobs).tolist() == [[False, True, True], [False, False, True]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_num_seqs": 2}, "no use for max_num_seqs"), ({"tensor_parallel_size": 5}, "JAX sees 4 devices")],
)
def test_options_that_cannot_be_honoured_are_refused(tiny_model, options, message):
    with pytest.raises(StartupError, match=message):
        load_model(tiny_model, **options)


def test_a_model_without_a_head_is_refused(tmp_path):
    save_family(CONFIGS["llama"](), tmp_path, auto=hf.AutoModel)
    with pytest.raises(StartupError, match="has no head"):
        load_model(tmp_path)
