"""The one matmul of the models, whether its weights are plain or packed, a layer's or an expert's."""

import math
from itertools import accumulate, groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxserve.errors import StartupError
from jaxserve.models.low_rank import LowRank, TrainedLowRank
from jaxserve.models.weights import Entry, Part, Scheme, Scope, Source, Vector
from jaxserve.pallas_kernels import matmul_cpu
from jaxserve.pallas_kernels.matrix import CODES_PER_BYTE, Matrix, RowTiles


class Matrices(nnx.Module):
    """A stack of matrices that are stored in one way. `axes` are the logical axes of their outputs and inputs."""

    def __init__(
        self, scope: Scope, parts: list[Part], inputs: Part, axes: tuple[str | None, str | None], scheme: Scheme | None
    ) -> None:
        layout, name = scope.layout, scope.resolve(parts[0].name)
        self.source, self.scheme, self.axes = Source(scope, parts), scheme, axes
        self.num_inputs = inputs.size
        is_permuted = bool(scheme and scheme.is_permuted)
        # A permuted matrix keeps its columns sorted by group, and shuffles its inputs to match.
        self.columns = _Columns(inputs.rows, layout.split_evenly(inputs.size, axes[1]) if is_permuted else inputs.rows)
        outputs, width = self.source.num_rows, self.columns.held.size
        self.permutation = scope.declare((width,), jnp.int32, axes[1:]) if is_permuted else None
        if scheme is None:
            # XLA reads an entry of a stack in place on a GPU. A CPU copies it first, which takes a third of a step.
            is_split = layout.on_cpu and not scope.experts
            declare, count = (layout.declare, len(scope.layers)) if is_split else (scope.declare, 1)
            self.values = nnx.List([declare((outputs, width), layout.dtype, axes) for _ in range(count)])
            self.scales = self.zeros = None
            return
        group_size, per_byte = self.columns.group_size(scheme.group_size or inputs.size), CODES_PER_BYTE[scheme.code]
        if group_size % per_byte:
            raise StartupError(f"{name} has {inputs.size} inputs, which cannot be packed in pairs on each device.")
        per_group = (width // group_size, outputs)
        # The integer formats store their groups' scales in 16 bits. The others' are few, or too small for float16.
        is_grouped_integer = scheme.code.startswith("int") and scheme.group_size
        scale_dtype = jnp.uint8 if scheme.code == "fp4" else layout.dtype if is_grouped_integer else jnp.float32
        code_dtype = jnp.int8 if scheme.code == "int8" else jnp.uint8
        self.values = nnx.List([scope.declare((outputs, width // per_byte), code_dtype, axes)])
        self.scales = scope.declare(per_group, scale_dtype, axes[::-1])
        self.zeros = scope.declare(per_group, jnp.int8, axes[::-1]) if scheme.has_zeros else None

    @property
    def is_split(self) -> bool:
        """Whether `values` has an array for each layer, in place of one stack."""
        return self.values[0].get_value().ndim == 2

    def __call__(self, inputs: Array, at: Entry | RowTiles, result_dtype: Any) -> Array:
        layout = self.source.scope.layout
        if self.is_split:
            assert not isinstance(at, RowTiles)
            # Only the product is repeated for each layer; the rest of a layer is compiled once.
            branches = [lambda one=one: matmul_cpu.multiply(inputs, one.get_value()) for one in self.values]
            return lax.switch(at, branches)
        inputs = inputs.astype(layout.operand_dtype)
        if self.permutation is not None:
            order = _flat(self.permutation, 1)[at.matrices if isinstance(at, RowTiles) else at]
            inputs = jnp.take_along_axis(layout.gather(inputs, self.axes[1]), order[..., None, :], -1, mode="clip")
        matrix = Matrix(
            values=_flat(self.values[0], 2),
            scales=None if self.scales is None else _flat(self.scales, 2),
            zeros=None if self.zeros is None else _flat(self.zeros, 2),
            code=self.scheme.code if self.scheme else None,
        )
        if isinstance(at, RowTiles):
            return layout.matmul.grouped(inputs, matrix, at, result_dtype=result_dtype)
        return layout.matmul(inputs, matrix, at, result_dtype=result_dtype)


class _Columns:
    """Which of the checkpoint's inputs each device is given, and which columns it holds: [shares, share]."""

    def __init__(self, given: np.ndarray, held: np.ndarray) -> None:
        self.given, self.held = given, held

    def group_size(self, stored: int) -> int:
        """The longest run of held columns that never spans two devices, two stored groups, or a group and padding."""
        edges = np.flatnonzero(np.diff(self.held.ravel() // stored)) + 1
        return math.gcd(self.held.shape[1], *edges.tolist())


def _flat(stack: nnx.Param[Any], rank: int) -> Array:
    """Layers and experts on one axis."""
    array = stack.get_value()
    return array.reshape(-1, *array.shape[-rank:])


class Linear(nnx.Module):
    """Multiplies by every part at once, as far as the parts are stored alike, and returns each part's outputs.

    If `inputs` are shared out among the devices, the results are partial sums, for `Layout.total`.
    """

    def __init__(
        self,
        scope: Scope,
        parts: list[Part],
        axes: tuple[str | None, str | None],
        *,
        inputs: Part | None = None,
        bias: bool = False,
        is_delicate: bool = False,
    ) -> None:
        inputs = inputs or Part.whole("", scope.config.hidden_size)

        def fusion_key(part: Part) -> tuple[Scheme | None, str]:
            scheme = scope.schemes(scope.resolve(part.name), is_delicate=is_delicate)
            return scheme, part.name if scheme and scheme.is_permuted else ""

        self.runs = nnx.List(
            [Matrices(scope, list(run), inputs, axes, scheme) for (scheme, _), run in groupby(parts, fusion_key)]
        )
        biases = [part._replace(name=f"{part.name}.bias") for part in parts]
        self.bias = Vector(scope, biases, axes[0]) if bias else None
        is_adaptable = scope.layout.adapter_slots and "{layer}" in scope.name and not scope.experts
        self.low_rank: LowRank | TrainedLowRank | None = nnx.data(None)
        if is_adaptable:
            self.low_rank = LowRank(scope, parts, inputs, axes)
        self.edges = tuple(accumulate(part.rows.shape[1] for part in parts))
        self.layout, self.input_axis, self.is_delicate = scope.layout, axes[1], is_delicate
        self.result_dtype = scope.layout.operand_dtype if axes[1] or scope.experts else jnp.float32

    @classmethod
    def to_hidden(cls, scope: Scope, name: str, inputs: Part, axis: str, *, bias: bool = False) -> "Linear":
        """The matmul that ends a layer, whose inputs are shared out along `axis`."""
        return cls(scope, [Part.whole(name, scope.config.hidden_size)], (None, axis), inputs=inputs, bias=bias)

    def __call__(self, inputs: Float[Array, "*rows inputs"], at: Entry | RowTiles = 0) -> list[Array]:
        """With `RowTiles`, the rows are [tiles, height]."""
        outputs = jnp.concatenate([run(inputs, at, self.result_dtype) for run in self.runs], -1).astype(jnp.float32)
        if self.bias is not None:
            bias = _flat(self.bias.stack, 1)[at.matrices, None] if isinstance(at, RowTiles) else self.bias[at]
            outputs += jnp.where(self.layout.share_index(self.input_axis) == 0, bias, 0)
        parts = jnp.split(outputs, self.edges[:-1], axis=-1)
        if self.low_rank is None or isinstance(at, RowTiles):
            return parts
        return list(map(jnp.add, parts, self.low_rank(inputs, at)))
