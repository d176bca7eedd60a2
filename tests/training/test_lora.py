"""Adapters that jaxserve trains, in peft."""

import jax
import numpy as np
import optax
import peft
import pytest
import transformers as hf
from flax import nnx

from jaxserve import StartupError
from jaxserve.training import add_lora, load_model, save_adapter, save_checkpoint
from tests.engines import random_prompts
from tests.models.tiny_families import CONFIGS, WITH_SIGHT, save_family
from tests.reference import Reference


@pytest.mark.parametrize(
    ("family", "devices", "targets"),
    [
        ("gpt2", 4, None),
        pytest.param("llama", 4, ["v_proj", "down_proj"], marks=pytest.mark.exhaustive),
        pytest.param("qwen3-next", 2, None, marks=pytest.mark.exhaustive),
        pytest.param("qwen3-moe", 1, None, marks=pytest.mark.exhaustive),
        pytest.param("gemma3", 1, None, marks=pytest.mark.exhaustive),
    ],
)
def test_an_adapter_does_the_same_here_in_peft_and_merged(family, devices, targets, tmp_path):
    auto = hf.AutoModelForImageTextToText if family in WITH_SIGHT else hf.AutoModelForCausalLM
    theirs = save_family((CONFIGS | WITH_SIGHT)[family](), tmp_path / "base", auto=auto)
    options, [prompt] = {"dtype": "float32", "tensor_parallel_size": devices}, random_prompts(20)
    model, without = load_model(tmp_path / "base", **options), Reference(theirs).logprobs(prompt)
    add_lora(model, rank=4, alpha=6, target_modules=targets)
    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda a: a + rng.normal(0, 0.1, a.shape), nnx.state(model, nnx.LoRAParam)))
    save_adapter(model, tmp_path / "adapter")
    save_checkpoint(model, tmp_path / "merged")

    expected = Reference(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")).logprobs(prompt)
    assert np.abs(expected - without).max() > 0.1
    for ours in model, load_model(tmp_path / "merged", **options):
        np.testing.assert_allclose(jax.nn.log_softmax(ours([prompt])[0]), expected, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "tensor_parallel_size": 2}], ids=["bfloat16", "int8"])
def test_an_adapter_learns_on_a_base_in_few_bits(tiny_model, options):
    model, token_ids = load_model(tiny_model, **options), np.array(random_prompts(30, 30))
    add_lora(model)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        only_adapter = nnx.DiffState(0, nnx.LoRAParam)
        loss, gradients = nnx.value_and_grad(lambda m: -m.logprobs(token_ids).mean(), argnums=only_adapter)(model)
        optimizer.update(model, gradients)
        return loss

    losses = [float(step(model, optimizer)) for _ in range(20)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "rank must be a positive integer"),
        ({"alpha": float("nan")}, "alpha positive"),
        ({"target_modules": ["q_proj", "lm_head"]}, "some of down_proj, gate_proj"),
        ({"target_modules": "q_proj"}, "must list some of"),
        ({"target_modules": []}, "must list some of"),
    ],
)
def test_bad_settings_are_refused(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        add_lora(load_model(tiny_model), **settings)


def test_what_cannot_be_saved_is_refused(tiny_model, tmp_path):
    model = load_model(tiny_model, quantization="int8")
    with pytest.raises(StartupError, match="has no adapter"):
        save_adapter(model, tmp_path)
    with pytest.raises(StartupError, match="quantised model cannot be saved"):
        save_checkpoint(model, tmp_path)
    with pytest.raises(TypeError, match="needs a model from load_model"):
        save_checkpoint(nnx.state(model), tmp_path)
    add_lora(model)
    with pytest.raises(StartupError, match="has an adapter already"):
        add_lora(model)
