"""One layer of a decoder, and how a run of layers is folded into loops."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from flax import nnx

from jaxserve.models.batch import Batch
from jaxserve.models.caches import CacheSpec, LayerCache
from jaxserve.models.layers.basic import MLP, Hidden, RMSNorm, scaled
from jaxserve.models.layers.experts import Experts
from jaxserve.models.weights import Entry, Scope


class Mixer(nnx.Module):
    """The part of a layer in which tokens meet, such as attention."""

    cache_spec: CacheSpec

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, Any]:
        """A partial sum, and the cache's arrays with this step's tokens written to them."""
        raise NotImplementedError


class Block(nnx.Module):
    """A mixer, an MLP, or both. `norms` names any norm before each that it has, and `output_norms` any after."""

    def __init__(
        self,
        scope: Scope,
        mixer: Mixer | None,
        mlp: MLP | Experts | None,
        *,
        norm: type[RMSNorm] = RMSNorm,
        norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm"),
        output_norms: tuple[str, ...] = (),
    ) -> None:
        self.layout = scope.layout
        self.residual_scale = scope.config.residual_scale
        self.mixer = mixer
        self.mlp = mlp
        self.cache_spec = mixer.cache_spec if mixer else None
        self.norms = nnx.List([norm(scope / name) for name in norms])
        self.output_norms = nnx.List([norm(scope / name) for name in output_norms])

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache | None) -> tuple[Hidden, Any]:
        """Without a mixer, it takes no cache and returns no arrays."""
        arrays = None
        if self.mixer:
            assert cache
            inputs, residual = self.mixer_inputs(hidden, entry, batch)
            mixed, arrays = self.mixer(inputs, entry, batch, cache)
            hidden = residual + self._finish(self.layout.total(mixed), entry, 0)
        if self.mlp:
            hidden += self._finish(self.feed_forward(hidden, entry, batch), entry, -1)
        return hidden, arrays

    def mixer_inputs(self, hidden: Hidden, entry: Entry, batch: Batch) -> tuple[Hidden, Hidden]:
        """What the mixer takes, and what its output is added to."""
        return _normed(self.norms, 0, hidden, entry), hidden

    def feed_forward(self, hidden: Hidden, entry: Entry, batch: Batch) -> Hidden:
        """The MLP's whole output, before any norm of it."""
        assert self.mlp
        return self.layout.total(self.mlp(_normed(self.norms, -1, hidden, entry), entry, batch))

    def _finish(self, output: Hidden, entry: Entry, norm_index: int) -> Hidden:
        output = _normed(self.output_norms, norm_index, output, entry)
        return output if self.residual_scale == 1 else scaled(self.layout, output, self.residual_scale)


def _normed(norms: nnx.List[RMSNorm], index: int, hidden: Hidden, entry: Entry) -> Hidden:
    return norms[index](hidden, entry) if len(norms) else hidden


class Repeat(NamedTuple):
    """From layer `start` on, `times` periods, each of which is these runs: a block and a number of layers."""

    start: int
    times: int
    runs: tuple[tuple[int, int], ...]


def find_repeats(blocks: Sequence[int]) -> tuple[Repeat, ...]:
    """Fold each layer's block into loops, so that a pattern is compiled once however often it repeats."""
    runs = [(block, len(list(run))) for block, run in groupby(blocks)]

    def times(length: int) -> int:
        return next(n for n in range(1, len(runs) + 1) if runs[n * length : (n + 1) * length] != runs[:length])

    repeats = []
    start = 0
    while runs:
        length = max(range(1, len(runs) + 1), key=lambda length: (times(length) - 1) * length)
        repeat = Repeat(start, times(length), tuple(runs[:length]))
        repeats.append(repeat)
        start += repeat.times * sum(count for _, count in repeat.runs)
        runs = runs[repeat.times * length :]
    return tuple(repeats)
