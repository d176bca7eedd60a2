"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2 and TinyLlama."""

from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.models.config import ModelConfig
from jaxserve.models.layers import GatedMLP, Hidden, LayerIndex, RMSNorm, SelfAttention, Vocabulary
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention import PagedAttention
from jaxserve.pallas_kernels.batch import Pool


class Llama(nnx.Module):
    TIED_TENSORS = ("lm_head.weight", "model.embed_tokens.weight")

    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        layer, layers = "model.layers.{}", config.num_layers
        self.config = config
        self.embedding = Vocabulary("model.embed_tokens", config, layout)
        self.attention_norm = RMSNorm(f"{layer}.input_layernorm", config, layout, layers=layers)
        self.attention = SelfAttention(
            query=f"{layer}.self_attn.q_proj",
            key=f"{layer}.self_attn.k_proj",
            value=f"{layer}.self_attn.v_proj",
            output=f"{layer}.self_attn.o_proj",
            config=config,
            layout=layout,
        )
        self.mlp_norm = RMSNorm(f"{layer}.post_attention_layernorm", config, layout, layers=layers)
        self.mlp = GatedMLP(
            gate=f"{layer}.mlp.gate_proj",
            up=f"{layer}.mlp.up_proj",
            down=f"{layer}.mlp.down_proj",
            config=config,
            layout=layout,
        )
        self.final_norm = RMSNorm("model.norm", config, layout)
        self.head = None if config.tied_embeddings else Vocabulary("lm_head", config, layout)

    def __call__(
        self, token_ids: Int[Array, " tokens"], positions: Int[Array, " tokens"], attend: PagedAttention, pool: Pool
    ) -> tuple[Hidden, Pool]:
        rotation, attend = self.config.rope.at(positions), attend.for_layers(pool, group=self.attention.group)

        def block(layer: LayerIndex, carried: tuple[Hidden, Pool]) -> tuple[Hidden, Pool]:
            hidden, pool = carried
            attended, pool = self.attention(self.attention_norm(hidden, layer), layer, rotation, attend, pool)
            hidden += attended
            return hidden + self.mlp(self.mlp_norm(hidden, layer), layer), pool

        hidden, pool = lax.fori_loop(0, self.config.num_layers, block, (self.embedding.embed(token_ids), pool))
        return self.final_norm(hidden), pool

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return (self.head or self.embedding).logits(hidden)

    def is_redundant(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although no weight is made from it."""
        return tensor.endswith(".rotary_emb.inv_freq") or tensor == self.TIED_TENSORS[0]
