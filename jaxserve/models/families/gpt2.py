"""GPT-2: learned positions, layer norms, no gate in its MLP, and matrices stored [inputs, outputs]."""

import re

from jaxserve.models.batch import Batch
from jaxserve.models.config import Activation, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, Embedding, Hidden, LayerNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.sharding import Layout
from jaxserve.models.tensor_names import View
from jaxserve.models.weights import Schemes, Scope


class Gpt2(Decoder):
    ARCHITECTURES = ["GPT2LMHeadModel"]
    MODEL_TYPES = ["gpt2"]
    DEFAULTS = {
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    NORM = LayerNorm
    EMBEDDING, LAYER, FINAL_NORM = "wte", "h.{layer}", "ln_f"

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        usual = {
            "hidden_size": fields.size("n_embd"),
            "intermediate_size": fields.size("n_inner", 4 * fields.size("n_embd")),
            "num_hidden_layers": fields.size("n_layer"),
            "num_attention_heads": fields.size("n_head"),
            "max_position_embeddings": fields.size("n_positions"),
            "rms_norm_eps": fields.get("layer_norm_epsilon", float),
            "hidden_act": fields.get("activation_function", Activation, "gelu_new"),
        }
        return ModelConfig.from_fields(
            fields | usual,
            rope=None,
            attention_bias=True,
            mlp_bias=True,
            attention_scale=None if fields.flag("scale_attn_weights") else 1.0,
            scales_by_depth=fields.flag("scale_attn_by_inverse_layer_idx"),
        )

    def __init__(self, config: ModelConfig, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        self.positions = Embedding(Scope(config=config, layout=layout, schemes=schemes), "wpe", config.context_length)

    def embed(self, batch: Batch) -> Hidden:
        return self.embedding(batch.token_ids) + self.positions(batch.positions)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "attn", kind.mixer, ("c_attn",), "c_proj")
        return Block(scope, attention, MLP(scope / "mlp", ("c_fc",), "c_proj"), norm=LayerNorm, norms=("ln_1", "ln_2"))

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        is_mask = tensor.endswith((".attn.bias", ".attn.masked_bias"))
        return None if is_mask else tensor.removeprefix("transformer.")

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        return {tensor: View(transposed=bool(re.search(r"\.c_\w+\.weight$", tensor)))}
