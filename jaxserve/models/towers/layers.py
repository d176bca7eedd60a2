"""The layers that towers share. A tower's layer comes in two halves, between which its patches attend."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from jaxserve.models.batch import Rows
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.attention import parts_of_one_projection, parts_of_separate_projections
from jaxserve.models.layers.basic import ACTIVATIONS, Hidden, RMSNorm
from jaxserve.models.layers.linear import Linear
from jaxserve.models.sharding import spread
from jaxserve.models.weights import Entry, Part, Scope
from jaxserve.pallas_kernels.rowwise_xla import Rotation

type Heads = Float[Array, "patches heads head_dim"]


def whole_linear(scope: Scope, name: str, inputs: int, outputs: int, *, bias: bool = False) -> Linear:
    """One that every device holds all of."""
    return Linear(scope, [Part.whole(name, outputs)], (None, None), inputs=Part.whole("", inputs), bias=bias)


def attended_inputs(scope: Scope) -> Part:
    """What each device has of the heads' outputs."""
    spec = KeyValueSpec.of(scope.config)
    query_heads, _ = spec.place_heads(scope.layout)
    return Part("", spec.num_heads * spec.head_dim, spread(query_heads, spec.head_dim))


class FeedForward(nnx.Module):
    """`names` are those of a gate if it has one, of the way up and of the way down. It has three `sizes`."""

    def __init__(
        self, scope: Scope, names: tuple[str, ...], sizes: tuple[int, int, int], *, activation: str, bias: bool
    ) -> None:
        *inner, down = names
        inputs, size, outputs = sizes
        rows = scope.layout.split_evenly(size, "mlp")
        parts = [Part(name, size, rows) for name in inner]
        self.inner = Linear(scope, parts, ("mlp", None), inputs=Part.whole("", inputs), bias=bias)
        self.down = Linear(scope, [Part.whole(down, outputs)], (None, "mlp"), inputs=Part("", size, rows), bias=bias)
        self.layout = scope.layout
        self.activation = ACTIVATIONS[activation]
        self.is_gated = len(inner) > 1

    def __call__(self, hidden: Array, entry: Entry, rows: Rows) -> Array:
        if self.is_gated:
            inner = self.layout.backend.rowwise.gate(self.activation, self.inner.fused(hidden, entry, rows))
        else:
            inner = self.inner.fused(hidden, entry, rows, self.activation)
        return self.layout.total(self.down.fused(inner, entry, rows))


class TowerLayer(nnx.Module):
    def project(self, hidden: Hidden, entry: Entry, rows: Rows, rotation: Rotation | None) -> list[Heads]:
        """Queries, keys and values."""
        raise NotImplementedError

    def finish(self, hidden: Hidden, attended: Hidden, entry: Entry, rows: Rows) -> Hidden:
        raise NotImplementedError


class LayerNames(NamedTuple):
    """Where the checkpoint has a layer's modules."""

    norms: tuple[str, str]
    projections: tuple[str, ...]
    """Of the queries, keys and values, or one that holds all three."""
    output: str
    mlp: tuple[str, ...]


class PreNormLayer(TowerLayer):
    def __init__(self, scope: Scope, names: LayerNames, norm: type[RMSNorm]) -> None:
        config = scope.config
        spec = KeyValueSpec.of(config)
        if len(names.projections) == 1:
            parts = parts_of_one_projection(names.projections[0], spec, scope.layout)
        else:
            parts = parts_of_separate_projections(names.projections, spec, scope.layout, gated=False)
        self.layout = scope.layout
        self.head_dim = config.head_dim
        self.norms = nnx.List([norm(scope / name) for name in names.norms])
        self.qkv = Linear(scope, parts, ("heads", None), bias=config.attention_bias)
        self.output = Linear.to_hidden(scope, names.output, attended_inputs(scope), "heads", bias=config.attention_bias)
        sizes = config.hidden_size, config.intermediate_size, config.hidden_size
        self.mlp = FeedForward(scope, names.mlp, sizes, activation=config.activation, bias=config.mlp_bias)

    def project(self, hidden: Hidden, entry: Entry, rows: Rows, rotation: Rotation | None) -> list[Heads]:
        projected = self.qkv(self.norms[0](hidden, entry), entry, rows)
        heads = [part.reshape(len(hidden), -1, self.head_dim) for part in projected]
        if rotation:
            heads[:2] = [self.layout.backend.rowwise.rotate(part, rotation) for part in heads[:2]]
        return heads

    def finish(self, hidden: Hidden, attended: Hidden, entry: Entry, rows: Rows) -> Hidden:
        hidden += self.layout.total(self.output.fused(attended, entry, rows))
        return hidden + self.mlp(self.norms[1](hidden, entry), entry, rows)
