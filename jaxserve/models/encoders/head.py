"""The head of a model that embeds or classifies: it pools each input's tokens, and takes the vector through steps."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxserve.errors import StartupError, brief
from jaxserve.files import pooler as folder
from jaxserve.files.pooler import Mode, Pooler
from jaxserve.models.batch import ALL_ROWS, Rows
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.encoder import Encoder
from jaxserve.models.encoders.steps import Norm, Projection, Residual, Step, TokenLogits, UnitLength, Vectors
from jaxserve.models.layers.basic import Head, Hidden, LayerNorm
from jaxserve.models.weights import Scope
from jaxserve.pallas_kernels.whole_attention_xla import owners_of

_DECODERS_CLASSIFIER = "score"
_TORCH_EPSILON = 1e-5
_TORCH_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


class PoolingHead(Head):
    """It takes the place of `model.head`."""

    def __init__(self, scope: Scope, model: Decoder, pooler: Pooler) -> None:
        hidden_size = model.config.hidden_size
        self.modes = pooler.modes
        steps: list[Step] = []
        if pooler.label_tokens:
            if not all(0 <= token < model.config.vocab_size for token in pooler.label_tokens):
                raise StartupError(f"The labels' tokens, {brief(pooler.label_tokens)}, are not all in the vocabulary.")
            steps = [TokenLogits(model.head, pooler.label_tokens, len(pooler.labels))]
        elif not pooler.modes and isinstance(model, Encoder):
            self.modes = (model.config.classifier_pooling,)
            steps = model.make_classifier(scope, len(pooler.labels))
        elif not pooler.modes:
            self.modes = ("lasttoken",)
            steps = [Projection(scope, _DECODERS_CLASSIFIER, hidden_size, len(pooler.labels), bias=False)]
        self.size = steps[-1].size if steps else len(self.modes) * hidden_size
        for layer in pooler.layers:
            steps.append(_step_of(scope, layer, self.size))
            self.size = steps[-1].size
        self.steps = nnx.List(steps)
        self.description = repr(pooler)

    def pool(self, hidden: Hidden, starts: Int[Array, " inputs+1"], pooled_from: Int[Array, " inputs"]) -> Vectors:
        """`pooled_from` is the position of each input's first token that counts."""
        return jnp.concatenate([_pool(mode, hidden, starts, pooled_from) for mode in self.modes], -1)

    def __call__(self, hidden: Vectors, rows: Rows = ALL_ROWS) -> Vectors:
        for step in self.steps:
            hidden = step(hidden, rows)
        return hidden


def unused_modules(family: type[Decoder], pooler: Pooler) -> tuple[str, ...]:
    """The heads that a checkpoint may hold, and that this way of pooling leaves aside."""
    classifier = family.CLASSIFIER_MODULES if issubclass(family, Encoder) else (_DECODERS_CLASSIFIER,)
    return (*(classifier if pooler.modes else ()), *(() if pooler.label_tokens else ("lm_head",)))


def _pool(mode: Mode, hidden: Hidden, starts: Array, pooled_from: Array) -> Vectors:
    """No token is multiplied by a mask, so one input's NaN stays its own."""
    if mode in ("cls", "lasttoken"):
        return hidden.at[starts[:-1] + pooled_from if mode == "cls" else starts[1:] - 1].get(mode="clip")
    count = len(pooled_from)
    owners = owners_of(starts, len(hidden))
    positions = jnp.arange(len(hidden)) - starts[owners]
    owners = jnp.where(positions >= pooled_from.at[owners].get(mode="clip"), owners, count)
    if mode == "max":
        return jax.ops.segment_max(hidden, owners, count)
    weights = positions + 1.0 if mode == "weightedmean" else jnp.ones(len(hidden))
    sums = jax.ops.segment_sum(hidden * weights[:, None], owners, count)
    totals = jax.ops.segment_sum(weights, owners, count)[:, None]
    return sums / (jnp.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)


def _step_of(scope: Scope, layer: folder.Dense | folder.LayerNorm | folder.Normalize, size: int) -> Step:
    if isinstance(layer, folder.Normalize):
        return UnitLength(scope, size)
    scope = replace(scope, schemes=lambda module, keep_unquantised: None) / layer.folder
    if isinstance(layer, folder.LayerNorm):
        scope = replace(scope, config=replace(scope.config, norm_epsilon=_TORCH_EPSILON))
        return Norm(LayerNorm(scope / "norm", size), size)
    if layer.in_features != size:
        raise StartupError(f"{layer.folder} takes vectors of {layer.in_features} numbers, and is given {size}.")
    name = layer.activation_function
    kind = name.rpartition(".")[2] if name.startswith("torch.") else name
    if kind not in _TORCH_ACTIVATIONS:
        raise StartupError(f"{layer.folder} ends in {brief(name)}. Supported: torch's {', '.join(_TORCH_ACTIVATIONS)}.")
    outputs = layer.out_features
    dense = Projection(scope, "linear", size, outputs, bias=layer.bias, activation=_TORCH_ACTIVATIONS[kind])
    if not layer.use_residual:
        return dense
    return Residual(dense, None if size == outputs else Projection(scope, "residual", size, outputs, bias=False))
