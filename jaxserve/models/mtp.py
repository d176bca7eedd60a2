"""A checkpoint's own layer for drafting. From a hidden state and the token after it, it predicts the next token."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxserve.errors import StartupError
from jaxserve.models.batch import Batch
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.basic import Hidden
from jaxserve.models.layers.linear import Linear
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Part, Schemes, Scope

_MOST_MTP_LAYERS = 64
_COPIES_OF_THE_TARGETS = (".embed_tokens.", ".shared_head.head.")


def read_mtp_layers(fields: Fields) -> range:
    """For `ModelConfig.mtp_layers`."""
    first = fields.size("num_hidden_layers")
    count = max(fields.count("num_nextn_predict_layers"), fields.count("num_mtp_layers"))  # As published; as saved.
    if count > _MOST_MTP_LAYERS:
        raise StartupError(f"In config.json, num_nextn_predict_layers is {count:,}. The limit is {_MOST_MTP_LAYERS}.")
    return range(first, first + count)


class MtpNames(NamedTuple):
    """Where the checkpoint has each module."""

    token_norm: str
    hidden_norm: str
    join: str
    layer: str
    final_norm: str


class MtpLayer(Decoder):
    """A family's head subclasses this and then the family, which gives it its block and its norms."""

    @classmethod
    def names(cls, config: ModelConfig) -> MtpNames:
        """As DeepSeek V3 has them: in the layer after the model's last. Of several, the first makes every draft."""
        if not config.mtp_layers:
            raise StartupError(
                "The method mtp needs a checkpoint with an MTP layer, and in this config.json "
                "num_nextn_predict_layers is 0. Use ngram or draft_model in speculative_config."
            )
        layer = cls.LAYER.format(layer=config.mtp_layers[0])
        return MtpNames(f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm")

    @classmethod
    def name_of(cls, tensor: str, config: ModelConfig) -> str | None:
        name = cls.rename(tensor) or ""
        is_own = name.startswith(tuple(f"{module}." for module in cls.names(config)))
        return name if is_own and not any(copy in name for copy in _COPIES_OF_THE_TARGETS) else None

    def __init__(self, config: ModelConfig, layout: Layout, schemes: Schemes) -> None:
        names = self.names(config)
        self.LAYER = names.layer
        self.FINAL_NORM = names.final_norm
        super().__init__(config, layout, schemes)
        del self.embedding, self.head
        root = Scope(config=config, layout=layout, schemes=schemes)
        self.token_norm = self.NORM(root / names.token_norm)
        self.hidden_norm = self.NORM(root / names.hidden_norm)
        outputs = Part.whole(names.join, config.hidden_size)
        inputs = Part.whole("", 2 * config.hidden_size)
        self.join = Linear(root, [outputs], (None, None), inputs=inputs, keep_unquantised=True)

    def draft_for(self, target: Decoder) -> None:
        self.embedding, self.head = target.embedding, target.head

    def embed(self, batch: Batch) -> Hidden:
        assert batch.previous_hidden is not None
        tokens = self.token_norm(self.layout.total(self.embedding(batch.token_ids)))
        previous = self.hidden_norm(batch.previous_hidden.astype(jnp.float32))
        joined = self.join.fused(jnp.concatenate([tokens, previous], -1), 0, batch.rows)
        return jnp.where(self.layout.share_index("vocab") == 0, joined, 0)
