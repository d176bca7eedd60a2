"""The one matmul of the models, whether its weights are plain or packed, a layer's or an expert's."""

import math
from itertools import accumulate, groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.errors import StartupError
from jaxserve.models.batch import Rows
from jaxserve.models.low_rank import LowRank, TrainedLowRank
from jaxserve.models.weights import Entry, Part, Scheme, Scope, Source, Vector
from jaxserve.pallas_kernels.matmul_xla import XlaMatmul
from jaxserve.pallas_kernels.matrix import CODES_PER_BYTE, Matrix, MatrixForm, RowTiles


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
        self.permutation = scope.declare((self.columns.held.size,), jnp.int32, axes[1:]) if is_permuted else None
        self.form = self._find_form(name)
        arrays = self.declare(layout.backend.matmul)
        self.values, self.scales, self.zeros = arrays["values"], arrays.get("scales"), arrays.get("zeros")

    def declare(self, kernel: XlaMatmul) -> dict[str, nnx.Param[Any]]:
        """Abstract stacks for all the devices, in this kernel's layout."""
        scope = self.source.scope
        logical = {"outputs": self.axes[0], "inputs": self.axes[1], None: None}
        stacks = {}
        for part, declared in kernel.declare(self.form).items():
            axes = tuple(logical[axis] for axis in declared.axes)
            shape = tuple(size * scope.layout.shares(axis) for size, axis in zip(declared.shape, axes, strict=True))
            stacks[part] = scope.declare(shape, declared.dtype, axes)
        return stacks

    def __call__(self, inputs: Array, at: Entry | RowTiles, rows: Rows, result_dtype: Any) -> Array:
        layout = self.source.scope.layout
        inputs = inputs.astype(layout.operand_dtype)
        if self.permutation is not None:
            order = self._flat(self.permutation)[at.matrices if isinstance(at, RowTiles) else at]
            inputs = jnp.take_along_axis(layout.gather(inputs, self.axes[1]), order[..., None, :], -1, mode="clip")
        if isinstance(at, RowTiles):
            return layout.backend.matmul.grouped(inputs, self._matrix(), at, result_dtype=result_dtype)
        return layout.backend.matmul(inputs, self._matrix(), at, result_dtype=result_dtype, num_rows=rows.num_real)

    def take_rows(self, rows: Int[Array, " rows"]) -> Float[Array, "rows inputs"]:
        """Of an embedding. A row that this device does not hold comes out as some other."""
        return self.source.scope.layout.backend.matmul.take_rows(self._matrix(), rows, self.form.inputs)

    def _find_form(self, name: str) -> MatrixForm:
        layout, scheme = self.source.scope.layout, self.scheme
        outputs = self.source.num_rows // layout.shares(self.axes[0])
        width = self.columns.held.shape[1]
        if scheme is None:
            return MatrixForm(code=None, outputs=outputs, inputs=width, dtype=layout.dtype)
        group_size = self.columns.group_size(scheme.group_size or self.num_inputs)
        if group_size % CODES_PER_BYTE[scheme.code]:
            raise StartupError(f"{name} has {self.num_inputs} inputs, which cannot be packed in pairs on each device.")
        # The integer formats store their groups' scales in 16 bits. The others' are few, or too small for float16.
        is_grouped_integer = scheme.code.startswith("int") and scheme.group_size
        return MatrixForm(
            code=scheme.code,
            outputs=outputs,
            inputs=width,
            dtype=jnp.uint8 if scheme.code == "fp4" else layout.dtype if is_grouped_integer else jnp.float32,
            groups=width // group_size,
            has_zeros=scheme.has_zeros,
        )

    def _matrix(self) -> Matrix:
        return Matrix(
            values=self._flat(self.values),
            scales=None if self.scales is None else self._flat(self.scales),
            zeros=None if self.zeros is None else self._flat(self.zeros),
            code=self.form.code,
            unpadded_outputs=self.form.outputs,
        )

    def _flat(self, stack: nnx.Param[Any]) -> Array:
        return _flat(stack, self.source.scope)


class _Columns:
    """Which of the checkpoint's inputs each device is given, and which columns it holds: [shares, share]."""

    def __init__(self, given: np.ndarray, held: np.ndarray) -> None:
        self.given, self.held = given, held

    def group_size(self, stored: int) -> int:
        """The longest run of held columns that never spans two devices, two stored groups, or a group and padding."""
        edges = np.flatnonzero(np.diff(self.held.ravel() // stored)) + 1
        return math.gcd(self.held.shape[1], *edges.tolist())


def _flat(stack: nnx.Param[Any], scope: Scope) -> Array:
    """Layers and experts on one axis."""
    array = stack.get_value()
    return array.reshape(-1, *array.shape[len(scope.stack_shape) :])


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

    def __call__(self, inputs: Float[Array, "rows inputs"], at: Entry, rows: Rows) -> list[Array]:
        return jnp.split(self.fused(inputs, at, rows), self.edges[:-1], axis=-1)

    def fused(self, inputs: Float[Array, "*rows inputs"], at: Entry | RowTiles, rows: Rows) -> Array:
        """All the parts' outputs, side by side. With `RowTiles`, the rows are [tiles, height]."""
        products = [run(inputs, at, rows, self.result_dtype) for run in self.runs]
        outputs = jnp.concatenate(products, -1).astype(jnp.float32)
        if self.bias is not None:
            biases = _flat(self.bias.stack, self.bias.source.scope)
            bias = biases[at.matrices, None] if isinstance(at, RowTiles) else self.bias[at]
            outputs += jnp.where(self.layout.share_index(self.input_axis) == 0, bias, 0)
        if self.low_rank is None or isinstance(at, RowTiles):
            return outputs
        return outputs + self.low_rank(inputs, at, rows)
