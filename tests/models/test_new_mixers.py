"""A family that the source knows nothing of: new caches, heads of two sizes, and blocks that lack a half.

The reference is a Llama of transformers', with the same parts put into it in torch.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from jax import lax
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from jaxserve import LLM, models
from jaxserve.models.caches import PagedSpec, RecurrentSpec
from jaxserve.models.config import LayerKind, ModelConfig
from jaxserve.models.families.llama import Llama
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block, Mixer
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.rope import Rope
from jaxserve.models.weights import Part
from jaxserve.training import load_model
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.reference import Reference
from tests.tiny_model import VOCAB_SIZE, randomised

HIDDEN, LATENT, DECAY, WINDOW, WIDE_HEAD = 32, 5, 0.9, 20, 512
LATENT_LAYER = LayerKind("full_attention", has_mlp=False)
AVERAGE_LAYER = LayerKind("linear_attention", has_mlp=False)
MLP_LAYER = LayerKind(None)
NARROW_LAYER = LayerKind("full_attention")
WIDE_LAYER = LayerKind("sliding_attention")
LAYERS = (LATENT_LAYER, LATENT_LAYER, AVERAGE_LAYER, AVERAGE_LAYER, MLP_LAYER, NARROW_LAYER, WIDE_LAYER)


def owners_of(addresses):
    """Each token's sequence."""
    tokens = jnp.arange(len(addresses.positions))
    return (tokens[:, None] >= addresses.sequences.query_starts[1:]).sum(-1)


def attend_to_latents(latents, context, is_seen):
    context = jnp.where(is_seen[..., None], context, 0)
    scores = jnp.where(is_seen, jnp.einsum("td,tsd->ts", latents, context), -jnp.inf)
    return jnp.einsum("ts,tsd->td", jax.nn.softmax(scores), context)


@dataclass(frozen=True, kw_only=True)
class LatentSpec(PagedSpec):
    """One vector for each token, which is its query, its key and its value."""

    flops_per_pair = 4 * LATENT

    def declare(self, layout, *, layers, pages, page_size, dtype):
        return jax.ShapeDtypeStruct((layers, pages, page_size, LATENT), dtype, sharding=layout.sharding())

    def for_step(self, layout, addresses, arrays):
        sequences, placement, positions = addresses
        tables = sequences.page_table.reshape(len(placement.pages), -1, sequences.page_table.shape[-1])
        slots = sequences.slots.at[owners_of(addresses)].get(mode="clip")

        def write_and_read(latents, cache):
            pages = placement.pages[cache.table]
            pool = cache.arrays.at[cache.depth, pages, placement.offsets].set(latents, mode="drop")
            context = pool[cache.depth, tables[cache.table, slots]].reshape(len(latents), -1, LATENT)
            is_real = pages < pool.shape[1]
            is_seen = jnp.arange(context.shape[1]) <= positions[:, None]
            return jnp.where(is_real[:, None], attend_to_latents(latents, context, is_seen), 0), pool

        return write_and_read

    def for_training(self, layout, length):
        def read(latents, cache):
            context = jnp.repeat(latents.reshape(-1, length, LATENT), length, 0)
            is_seen = jnp.arange(length) <= jnp.arange(len(latents))[:, None] % length
            return attend_to_latents(latents, context, is_seen), None

        return read


@dataclass(frozen=True)
class AverageSpec(RecurrentSpec):
    """A moving average."""

    def declare(self, layout, *, layers, slots):
        return jax.ShapeDtypeStruct((layers, slots, LATENT), jnp.float32, sharding=layout.sharding())

    def for_step(self, layout, addresses, arrays):
        sequences = addresses.sequences
        owners = owners_of(addresses)
        slots = jnp.where(owners < sequences.num_sequences, sequences.slots[owners], arrays.shape[1])

        def write_and_read(latents, cache):
            def take_token(states, token):
                latent, slot, position = token
                before = states.at[cache.depth, slot].get(mode="fill", fill_value=0)
                average = DECAY * jnp.where(position > 0, before, 0) + (1 - DECAY) * latent
                return states.at[cache.depth, slot].set(average, mode="drop"), average

            states, averages = lax.scan(take_token, cache.arrays, (latents, slots, addresses.positions))
            return averages, states

        return write_and_read

    def for_training(self, layout, length):
        def read(latents, cache):
            return (average_weights(length) @ latents.reshape(-1, length, LATENT)).reshape(latents.shape), None

        return read


def average_weights(length):
    distances = np.arange(length)[:, None] - np.arange(length)
    return np.tril((1 - DECAY) * DECAY**distances).astype(np.float32)


class ToyMixer(Mixer):
    def __init__(self, scope, cache_spec):
        self.cache_spec = cache_spec
        self.down = Linear(scope, [Part.whole("down", LATENT)], (None, None))
        self.up = Linear(scope, [Part.whole("up", HIDDEN)], (None, None), inputs=Part.whole("", LATENT))

    def __call__(self, hidden, entry, batch, cache):
        mixed, arrays = cache.kernel(self.down.fused(hidden, entry, batch.rows), cache)
        return self.up.fused(mixed, entry, batch.rows), arrays


class Toy(Llama):
    ARCHITECTURES: ClassVar = ["ToyForCausalLM"]

    @classmethod
    def read_config(cls, fields):
        wide_rope = Rope.from_json(fields.values, head_dim=WIDE_HEAD, trained_length=1)
        return ModelConfig.from_fields(fields, layers=LAYERS, windowed_rope=wide_rope)

    def make_block(self, scope, kind):
        if kind == MLP_LAYER:
            return Block(scope, None, MLP(scope / "mlp"), norms=("post_attention_layernorm",))
        if not kind.has_mlp:
            spec = LatentSpec() if kind == LATENT_LAYER else AverageSpec()
            return Block(scope, ToyMixer(scope / "self_attn", spec), None, norms=("input_layernorm",))
        wide = KeyValueSpec(num_heads=4, num_kv_heads=1, head_dim=WIDE_HEAD, window=WINDOW)
        attention = SelfAttention(scope / "self_attn", kind.mixer, cache=wide if kind == WIDE_LAYER else None)
        return Block(scope, attention, MLP(scope / "mlp"))


class TorchMixer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.down = torch.nn.Linear(HIDDEN, LATENT, bias=False)
        self.up = torch.nn.Linear(LATENT, HIDDEN, bias=False)

    def forward(self, hidden_states, **_):
        latents = self.down(hidden_states)
        if self.kind == AVERAGE_LAYER:
            return self.up(torch.from_numpy(average_weights(latents.shape[1])) @ latents), None
        attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=1.0)
        return self.up(attend(latents, latents, latents)), None


class TorchWideAttention(LlamaAttention):
    def forward(self, hidden_states, **_):
        positions = torch.arange(hidden_states.shape[1])
        distances = positions[:, None] - positions
        rotation = LlamaRotaryEmbedding(self.config)(hidden_states, positions[None])
        return super().forward(hidden_states, rotation, ((distances >= 0) & (distances < WINDOW))[None, None])


class NoMixer(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


class NoMlp(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


def torch_toy(config):
    model = hf.LlamaForCausalLM(config)
    wide = hf.LlamaConfig(**config.to_dict() | {"head_dim": WIDE_HEAD, "num_key_value_heads": 1})
    wide._attn_implementation = "sdpa"
    for kind, layer in zip(LAYERS, model.model.layers, strict=True):
        if kind == WIDE_LAYER:
            layer.self_attn = TorchWideAttention(wide, 0)
        elif kind == MLP_LAYER:
            layer.self_attn = NoMixer()
            layer.input_layernorm = torch.nn.Identity()
        elif not kind.has_mlp:
            layer.self_attn = TorchMixer(kind)
            layer.mlp = NoMlp()
            layer.post_attention_layernorm = torch.nn.Identity()
    return model


@pytest.fixture
def reference(tmp_path, monkeypatch):
    """Registers the family, and writes its checkpoint."""
    monkeypatch.setattr(models, "FAMILIES", (*models.FAMILIES, Toy))
    config = hf.LlamaConfig(
        architectures=Toy.ARCHITECTURES,
        vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN,
        intermediate_size=48,
        num_hidden_layers=len(LAYERS),
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = randomised(torch_toy, config)
    config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return Reference(model)


@pytest.mark.usefixtures("quick_cores")
def test_new_caches_are_chunked_shared_swapped_and_preempted(reference, tmp_path):
    first, evicting, *others = random_prompts(70, 120, 1, 9, 17, 40)
    options = TINY | {"skip_tokenizer_init": True, "max_model_len": 128, "num_gpu_blocks_override": 29}
    options["max_num_seqs"] = 32  # Which brings enough snapshots for the first prompt's to outlast the second.
    with LLM(tmp_path, **options, swap_space=0.01) as llm:
        [alone] = llm.generate(first, greedy(4, logprobs=3, prompt_logprobs=2))
        [longest] = llm.generate(evicting, greedy(8, logprobs=3))  # It takes the whole pool.
        [from_the_host] = llm.generate(first, greedy(4, logprobs=3))
        batch = llm.generate(others, greedy(40, logprobs=3))
        assert stats_of(llm).preemptions > 0
        assert stats_of(llm).restarts.total() == 0
    assert from_the_host.num_cached_tokens == 64
    for output in alone, longest, from_the_host, *batch:
        reference.assert_greedy(output)


def test_new_mixers_run_in_the_training_forward_pass(reference, tmp_path):
    rows = random_prompts(30, 30)
    logits = load_model(str(tmp_path), dtype="float32")(rows)
    np.testing.assert_allclose(jax.nn.log_softmax(logits), [reference.logprobs(row) for row in rows], atol=1e-3)
