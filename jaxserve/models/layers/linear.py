"""The one matmul of the models, whether its weights are plain or quantised, a layer's or an expert's.

A `Linear` fuses some of the checkpoint's modules, its *parts*. Neighbouring parts that are stored alike are one
*run*, which is one stack of `Matrices` and one product:

    parts    q_proj (int4)   k_proj (int4)   v_proj (bfloat16)
    runs     |------- Matrices --------|     |--- Matrices --|
"""

import math
from itertools import accumulate, groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.errors import StartupError
from jaxserve.models.batch import Rows
from jaxserve.models.layers.low_rank import LowRank, TrainedLowRank
from jaxserve.models.weights import Entry, Part, Scheme, Scope, Source, Vector
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.pallas_kernels.rowwise_xla import Activation

type Axes = tuple[str | None, str | None]
"""The logical axes of a matrix's outputs and of its inputs."""


class Linear(nnx.Module):
    """If `inputs` are shared out among the devices, the results are partial sums, for `Layout.total`.

    If `unpacked`, its matrices are held as plain floats, however the checkpoint stores them.
    """

    def __init__(
        self,
        scope: Scope,
        parts: list[Part],
        axes: Axes,
        *,
        inputs: Part | None = None,
        bias: bool = False,
        keep_unquantised: bool = False,
        unpacked: bool = False,
    ) -> None:
        output_axis, input_axis = axes
        inputs = inputs or Part.whole("", scope.config.hidden_size)
        self.layout = scope.layout
        self.input_axis = input_axis
        self.keep_unquantised = keep_unquantised
        self.edges = tuple(accumulate(part.rows.shape[1] for part in parts))  # Where each part's outputs end.
        self.result_dtype = scope.layout.operand_dtype if input_axis or scope.experts else jnp.float32

        def storage_of(part: Part) -> tuple[Scheme | None, str]:
            scheme = scope.schemes(scope.resolve(part.name), keep_unquantised=keep_unquantised or unpacked)
            # Each permuted module has its own order of inputs, and so cannot be fused with another.
            return scheme, part.name if scheme and scheme.is_permuted else ""

        self.runs: nnx.List[Matrices] = nnx.List()
        for (scheme, _), run in groupby(parts, storage_of):
            self.runs.append(Matrices(scope, list(run), inputs, axes, scheme, unpacked=unpacked))

        biases = [part._replace(name=f"{part.name}.bias") for part in parts]
        self.bias = Vector(scope, biases, output_axis) if bias else None

        self.low_rank: LowRank | TrainedLowRank | None = nnx.data(None)
        is_in_a_layer = "{layer}" in scope.name
        if scope.layout.adapter_slots and is_in_a_layer and not scope.experts:
            self.low_rank = LowRank(scope, parts, inputs, axes)

    @classmethod
    def to_hidden(cls, scope: Scope, name: str, inputs: Part, axis: str, *, bias: bool = False) -> "Linear":
        """The matmul that ends a layer, whose inputs are shared out along `axis`."""
        return cls(scope, [Part.whole(name, scope.config.hidden_size)], (None, axis), inputs=inputs, bias=bias)

    def __call__(self, inputs: Float[Array, "rows inputs"], at: Entry, rows: Rows) -> list[Array]:
        """Each part's outputs."""
        return jnp.split(self.fused(inputs, at, rows), self.edges[:-1], axis=-1)

    def fused(
        self,
        inputs: Float[Array, "*rows inputs"],
        at: Entry | RowTiles,
        rows: Rows,
        activation: Activation | None = None,
    ) -> Array:
        """All the parts' outputs, side by side. With `RowTiles`, the rows are [tiles, height]."""
        bias = self._bias(at)
        is_one_product = len(self.runs) == 1 and self.low_rank is None
        if bias is not None and is_one_product and not isinstance(at, RowTiles):
            return self.runs[0].biased(inputs, at, rows, self.result_dtype, bias, activation)
        products = [run(inputs, at, rows, self.result_dtype) for run in self.runs]
        outputs = jnp.concatenate(products, -1).astype(jnp.float32)
        if bias is not None:
            outputs += bias
        if self.low_rank is not None and not isinstance(at, RowTiles):
            outputs += self.low_rank(inputs, at, rows)
        return self.layout.backend.rowwise.activate(activation, outputs) if activation else outputs

    def _bias(self, at: Entry | RowTiles) -> Array | None:
        if self.bias is None:
            return None
        biases = _flatten(self.bias.stack, self.bias.source.scope)
        bias = biases[at.matrices, None] if isinstance(at, RowTiles) else self.bias[at]
        # Of the devices whose partial sums will be added up, only one adds the bias.
        return jnp.where(self.layout.share_index(self.input_axis) == 0, bias, 0)


class Matrices(nnx.Module):
    """A stack of matrices that are stored in one way."""

    def __init__(
        self, scope: Scope, parts: list[Part], inputs: Part, axes: Axes, stored: Scheme | None, *, unpacked: bool
    ) -> None:
        scheme = None if unpacked else stored
        self.layout = scope.layout
        self.source = Source(scope, parts)
        self.stored_scheme = stored
        self.scheme = scheme
        self.output_axis, self.input_axis = axes
        self.num_inputs = inputs.size

        # A permuted matrix keeps its columns sorted by group, and shuffles its inputs to match.
        is_permuted = scheme is not None and scheme.is_permuted
        held = self.layout.split_evenly(inputs.size, self.input_axis) if is_permuted else inputs.rows
        self.columns = _Columns(given=inputs.rows, held=held)
        self.permutation = scope.declare((held.size,), jnp.int32, (self.input_axis,)) if is_permuted else None

        self.form = self._find_form()
        stacks = self.declare(self.layout.backend.matmul)
        self.values = stacks["values"]
        self.scales = stacks.get("scales")
        self.zeros = stacks.get("zeros")
        self.output_scales = stacks.get("output_scales")
        self.input_scale = stacks.get("input_scale")

    @property
    def form_in_use(self) -> MatrixForm:
        return self.layout.backend.matmul.form_in_use(self.form)

    def declare(self, kernel: XlaMatmul) -> dict[str, nnx.Param[Any]]:
        """Abstract stacks for all the devices, in this kernel's layout."""
        logical_axes = {"outputs": self.output_axis, "inputs": self.input_axis, None: None}
        stacks = {}
        for name, share in kernel.declare(self.form).items():
            axes = tuple(logical_axes[axis] for axis in share.axes)
            shape = tuple(size * self.layout.shares(axis) for size, axis in zip(share.shape, axes, strict=True))
            stacks[name] = self.source.scope.declare(shape, share.dtype, axes)
        return stacks

    def __call__(self, inputs: Array, at: Entry | RowTiles, rows: Rows, result_dtype: Any) -> Array:
        matmul = self.layout.backend.matmul
        inputs = self._operand(inputs, at)
        if isinstance(at, RowTiles):
            return matmul.grouped(inputs, self._matrix(), at, result_dtype=result_dtype)
        return matmul(inputs, self._matrix(), at, result_dtype=result_dtype, num_rows=rows.num_real)

    def biased(
        self, inputs: Array, at: Entry, rows: Rows, result_dtype: Any, bias: Array, activation: Activation | None
    ) -> Array:
        """A kernel may finish each output while it is still in the processor's cache."""
        matmul = self.layout.backend.matmul
        inputs = self._operand(inputs, at)
        return matmul.biased(
            inputs, self._matrix(), at, bias, activation, result_dtype=result_dtype, num_rows=rows.num_real
        )

    def take_rows(self, rows: Int[Array, " rows"]) -> Float[Array, "rows inputs"]:
        """Of an embedding. A row that this device does not hold comes out as some other."""
        return self.layout.backend.matmul.take_rows(self._matrix(), rows, self.form.inputs)

    def _operand(self, inputs: Array, at: Entry | RowTiles) -> Array:
        inputs = inputs.astype(self.layout.operand_dtype)
        if self.permutation is None:
            return inputs
        entries = at.matrices if isinstance(at, RowTiles) else at
        order = _flatten(self.permutation, self.source.scope)[entries]
        all_inputs = self.layout.gather(inputs, self.input_axis)
        return jnp.take_along_axis(all_inputs, order[..., None, :], -1, mode="clip")

    def _find_form(self) -> MatrixForm:
        """Of one device's share of one matrix."""
        scheme = self.scheme
        outputs = self.source.num_rows // self.layout.shares(self.output_axis)
        inputs = self.columns.held.shape[1]
        if scheme is None:
            return MatrixForm(code=None, outputs=outputs, inputs=inputs, dtype=self.layout.dtype)

        group_size = self.columns.group_size(scheme.group_size or self.num_inputs)
        if group_size % CODES_PER_BYTE[scheme.code]:
            name = self.source.scope.resolve(self.source.parts[0].name)
            raise StartupError(f"{name} has {self.num_inputs} inputs, which cannot be packed in pairs on each device.")
        return MatrixForm(
            code=scheme.code,
            outputs=outputs,
            inputs=inputs,
            dtype=_scale_dtype(scheme, self.layout.dtype),
            groups=inputs // group_size,
            has_zeros=scheme.has_zeros,
            activations=scheme.activations,
        )

    def _matrix(self) -> Matrix:
        form = self.form_in_use
        parts: dict[str, Any] = {name: _flatten(getattr(self, name), self.source.scope) for name in form.parts()}
        return Matrix(**parts, code=form.code, activations=form.activations, unpadded_outputs=form.outputs)


class _Columns:
    """Which of the checkpoint's inputs each device is given, and which columns it holds: [shares, share]."""

    def __init__(self, *, given: np.ndarray, held: np.ndarray) -> None:
        self.given = given
        self.held = held

    def group_size(self, stored_group_size: int) -> int:
        """The longest run of held columns that never spans two devices, two stored groups, or a group and padding."""
        stored_groups = self.held.ravel() // stored_group_size
        edges = np.flatnonzero(np.diff(stored_groups)) + 1
        return math.gcd(self.held.shape[1], *edges.tolist())


def _scale_dtype(scheme: Scheme, model_dtype: Any) -> Any:
    if scheme.code in ("fp4", "nvfp4"):
        return jnp.uint8  # The bits of 8-bit floats.
    if scheme.code.startswith("int") and scheme.group_size:
        return model_dtype
    return jnp.float32  # The others' scales are few, or too small for float16.


def _flatten(stack: nnx.Param[Any], scope: Scope) -> Array:
    """Put a stack's layers and experts on one axis."""
    array = stack.get_value()
    entry_shape = array.shape[len(scope.stack_shape) :]
    return array.reshape(-1, *entry_shape)
