"""How a token chooses its experts, and weighs them."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import Batch
from jaxserve.models.layers.basic import Hidden
from jaxserve.models.layers.linear import Linear
from jaxserve.models.weights import Entry, Part, Scope, Vector

type _Scores = Float[Array, "tokens experts"]

_SMALLEST_SUM = 1e-20  # Every chosen sigmoid may have underflowed.


class Routes(NamedTuple):
    weights: Float[Array, "tokens active"]
    experts: Int[Array, "tokens active"]


class Router(nnx.Module):
    """The best of a softmax over all the experts."""

    def __init__(self, scope: Scope, name: str = "gate", *, bias: bool = False) -> None:
        assert scope.config.experts
        self.config = scope.config.experts
        self.rowwise = scope.layout.backend.rowwise
        parts = [Part.whole(name, self.config.count)]
        self.linear = Linear(scope, parts, (None, None), bias=bias, keep_unquantised=True)

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch) -> Routes:
        logits = self.linear.fused(hidden, entry, batch.rows)
        return Routes(*self.rowwise.route(logits, self.config.active, renormalised=self.config.renormalised))


class SigmoidRouter(Router):
    """DeepSeek V3's. Each expert is scored by itself, and a correction sways the choice but not the weights."""

    def __init__(self, scope: Scope, correction: str = "gate.e_score_correction_bias") -> None:
        super().__init__(scope)
        self.correction = Vector(scope, [Part.whole(correction, self.config.count)])

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch) -> Routes:
        config = self.config
        scores = self.rowwise.activate("sigmoid", self.linear.fused(hidden, entry, batch.rows))
        corrected = scores + lax.stop_gradient(self.correction[entry])
        if config.active_groups < config.groups:
            corrected = _within_best_groups(corrected, config.groups, config.active_groups)
        _, chosen = lax.top_k(corrected, config.active)
        weights = jnp.take_along_axis(scores, chosen, -1, mode="clip")
        if config.renormalised:
            # XLA's own sum would round differently for different numbers of tokens.
            weights /= self.rowwise.weighted_sum(weights[..., None], jnp.ones_like(weights)) + _SMALLEST_SUM
        return Routes(weights * config.scale, chosen)


def _within_best_groups(scores: _Scores, groups: int, active_groups: int) -> _Scores:
    """A group of neighbouring experts is as good as the sum of its best two. The other groups' scores become -inf."""
    by_group = scores.reshape(len(scores), groups, -1)
    best_two, _ = lax.top_k(by_group, 2)
    _, best_groups = lax.top_k(best_two[..., 0] + best_two[..., 1], active_groups)
    is_kept = (best_groups[..., None] == jnp.arange(groups)).any(1)
    return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)
