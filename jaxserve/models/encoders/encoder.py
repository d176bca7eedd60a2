"""What encoders have in common. They are built of a decoder's layers, and differ in how they begin and end."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Array, Float

from jaxserve.files.pooler import Mode
from jaxserve.models.batch import Batch
from jaxserve.models.caches import LayerCache
from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.steps import Step
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, Hidden, LayerNorm, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Entry, Scope


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    has_head: bool = False
    is_causal: bool = False
    token_types: int = 0
    padding_token: int | None = None
    """If set, positions count from the number after this one, and pass over any such token, as RoBERTa's do."""
    norm_bias: bool = True
    classifier_pooling: Mode = "cls"
    classifier_bias: bool = True
    classifier_activation: str = "tanh"


class Encoder(Decoder):
    config: EncoderConfig
    CLASSIFIER_MODULES: ClassVar[tuple[str, ...]]
    """Those that only `make_classifier` has a use for."""

    def make_classifier(self, scope: Scope, num_labels: int) -> list[Step]:
        """What the family's ForSequenceClassification does with the pooled vector."""
        raise NotImplementedError

    def embed_inputs(self, words: Hidden, batch: Batch) -> Hidden:
        """What the first layer takes."""
        raise NotImplementedError

    def attention_biases(self) -> Float[Array, "heads 2*context-1"] | None:
        """What every layer adds to a score, by the query's position less the key's, with 0 in the middle."""
        return None

    def begin(self, batch: Batch) -> tuple[Hidden, Batch]:
        words, batch = super().begin(batch)
        return self.embed_inputs(words, batch), batch


class FusedAttention(SelfAttention):
    """It neither norms nor rotates its heads, so they go from the matmul to the kernel as one array."""

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, Any]:
        heads = self.qkv.fused(hidden, entry, batch.rows).reshape(len(hidden), -1, self.cache_spec.head_dim)
        attended = cache.kernel.fused(heads, scale=self.scale).reshape(len(hidden), -1)
        return self.output.fused(attended, entry, batch.rows), None


class PostNormBlock(Block):
    """Each norm comes after its sum, as in the first transformer."""

    def __init__(self, scope: Scope, mixer: FusedAttention, mlp: MLP, *, norms: tuple[str, str]) -> None:
        super().__init__(scope, mixer, mlp, norms=())
        self.mixer_norm = LayerNorm(scope / norms[0])
        self.mlp_norm = LayerNorm(scope / norms[1])

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache | None) -> tuple[Hidden, Any]:
        assert self.mixer and self.mlp and cache
        mixed, arrays = self.mixer(hidden, entry, batch, cache)
        hidden = self.mixer_norm(self.layout.total(mixed), entry, residual=hidden)
        output = self.mlp(hidden, entry, batch)
        return self.mlp_norm(self.layout.total(output), entry, residual=hidden), arrays


class NoNorm(RMSNorm):
    """Stands where most models have a norm, and this one has none."""

    def __init__(self, scope: Scope, size: int | None = None) -> None:
        pass

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return hidden
