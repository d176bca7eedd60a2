"""MPNet: RoBERTa's embeddings, and a learned bias on each score, by how far apart the two tokens are."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxserve.models.config import Fields, LayerKind
from jaxserve.models.encoders.bert import Roberta
from jaxserve.models.encoders.encoder import EncoderConfig, FusedAttention, PostNormBlock
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.sharding import Layout, own_row
from jaxserve.models.weights import Part, Schemes, Scope, Vector

_BUCKETS = 32
# Half the buckets are for each side. These are the least distances in each: exact at first, and then times √2.
_EDGES = 0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91


class MpNet(Roberta):
    ARCHITECTURES = ["MPNetModel"]
    MODEL_TYPES = ["mpnet"]

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> EncoderConfig:
        fields.require("relative_attention_num_buckets", _BUCKETS)
        return super().read_config(fields | {"pad_token_id": 1}, token_types=0)  # transformers fixes it so.

    def __init__(self, config: EncoderConfig, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        part = Part.whole("encoder.relative_attention_bias.weight", _BUCKETS)
        scope = Scope(config=config, layout=layout, schemes=schemes)
        self.biases = Vector(scope, [part], row_shape=(config.num_heads,))

    def attention_biases(self) -> Float[Array, "heads 2*context-1"]:
        context, heads = self.config.context_length, self.config.num_heads
        distances = np.arange(1 - context, context)
        buckets = np.searchsorted(_EDGES, abs(distances), "right") - 1 + len(_EDGES) * (distances < 0)
        own_heads, _ = self.layout.place_heads(heads, heads)
        return self.biases[0].T[own_row(own_heads)][:, buckets]

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return PostNormBlock(
            scope,
            FusedAttention(scope / "attention.attn", kind.mixer, ("q", "k", "v"), "o"),
            MLP(scope, ("intermediate.dense",), "output.dense"),
            norms=("attention.LayerNorm", "output.LayerNorm"),
        )
