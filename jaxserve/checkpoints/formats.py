"""How each format stores one matrix, and how it gets, still packed, to the form in pallas_kernels/matmul/matrix.py.

With N outputs, K inputs and G groups, and narrow values filling int32 words from the low bits:

    awq       qweight [K, N/8]         qzeros [G, N/8]   scales [G, N]    A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
    gptq      qweight [K/8, N]         qzeros [G, N/8]   scales [G, N]    g_idx [K]. Zeros are less one, except in v2
    packed    weight_packed [N, K/8]   weight_zero_point [N/8, G]         weight_scale [N, G]   weight_g_idx [K]
    scaled    weight [N, K]            weight_scale or weight_scale_inv, for the whole, each row, or each block
    mxfp4     blocks [N, G, 16]        scales [N, G]
    ct_nvfp4  weight_packed [N, K/2]   weight_scale [N, G]                weight_global_scale, which is divided by
    mo_nvfp4  weight [N, K/2]          weight_scale [N, G]                weight_scale_2, which is multiplied by

The last two are compressed-tensors' and ModelOpt's. Static activations have an input_scale, or an activation_scale.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from jaxserve.checkpoints.tensor_files import Tensor
from jaxserve.errors import StartupError
from jaxserve.models.weights import Scheme
from jaxserve.pallas_kernels.attention.pool_types import FP8_NAN
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, Matrix
from jaxserve.pallas_kernels.matmul.xla import unpack

FLOATS = ("BF16", "F16", "F32", "F64")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_PIECE = 1 << 20
_ONE_NUMBER = (), (1,), (1, 1)
_NVFP4_NAMES = {"ct_nvfp4": ("weight_packed", "weight_global_scale"), "mo_nvfp4": ("weight", "weight_scale_2")}
_unpack = jax.jit(unpack)


class Expected(NamedTuple):
    types: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    is_optional: bool = False


class Stored(NamedTuple):
    values: np.ndarray
    """[outputs, columns]"""
    scales: np.ndarray | None = None
    """[outputs, groups], as are `zeros`."""
    zeros: np.ndarray | None = None
    order: np.ndarray | None = None
    """The input that each column multiplies, if the matrix is permuted."""
    output_scales: np.ndarray | None = None
    """[outputs, 1]"""
    input_scale: float = 0.0
    """0 if there is none to be used."""


class StoredModule:
    """One of the checkpoint's linear modules."""

    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, scheme: Scheme | None, outputs: int, inputs: int
    ) -> None:
        self._tensors, self._name, self._outputs, self._inputs = tensors, name, outputs, inputs
        self._scheme, self._format = scheme, scheme.format if scheme else "plain"
        self._group_size = (scheme and scheme.group_size) or inputs
        self._bits = 8 // CODES_PER_BYTE[scheme.code] if scheme else 0

    def expected(self) -> dict[str, Expected]:
        return {f"{self._name}.{kind}": expected for kind, expected in self._expected().items()}

    def read(self) -> Stored:
        scheme = self._scheme
        if scheme is None:
            return Stored(self._read("weight"))
        readers: dict[str, Callable[[Scheme], Stored]] = {
            "plain": self._quantise,
            "awq": self._read_awq,
            "gptq": self._read_gptq,
            "gptq_v2": self._read_gptq,
            "packed": self._read_packed,
            "scaled": self._read_scaled,
            "mxfp4": lambda _: Stored(self._read("blocks").reshape(self._outputs, -1), self._read("scales")),
            "ct_nvfp4": self._read_nvfp4,
            "mo_nvfp4": self._read_nvfp4,
        }
        stored = readers[scheme.format](scheme)
        if scheme.activations == "static":
            stored = stored._replace(input_scale=self._input_scale())
        if stored.zeros is not None and not scheme.has_zeros:
            if (stored.zeros != (8 if scheme.code == "int4" else 0)).any():
                raise StartupError(f"quantization_config calls {self._name} symmetric, and its zero points are not.")
            stored = stored._replace(zeros=None)
        return self._sort_columns(stored, scheme)

    def read_unpacked(self) -> Stored:
        """As plain floats, however it is stored."""
        stored, scheme = self.read(), self._scheme
        if scheme is None:
            return stored
        step = math.gcd(self._group_size, self._inputs)  # The last group may be short, and a kernel's are all alike.
        groups = np.arange(0, self._inputs, step) // self._group_size
        parts: dict[str, Any] = {
            "values": stored.values,
            "scales": None if stored.scales is None else stored.scales[:, groups].T,
            "zeros": None if stored.zeros is None else stored.zeros[:, groups].T,
            "output_scales": None if stored.output_scales is None else stored.output_scales.T,
        }
        weight = np.asarray(_unpack(Matrix(**parts, code=scheme.code)))
        return Stored(weight if stored.order is None else weight[:, np.argsort(stored.order)])

    def _expected(self) -> dict[str, Expected]:
        outputs, inputs, scheme = self._outputs, self._inputs, self._scheme
        if scheme is None or self._format == "plain":
            return {"weight": Expected(FLOATS, ((outputs, inputs),))}
        groups, words = -(-inputs // self._group_size), ("I32",)
        output_words, input_words = (-(-size * self._bits // 32) for size in (outputs, inputs))
        indices = Expected(("I32", "I64"), ((inputs,),), not scheme.is_permuted)
        if self._format == "mxfp4":
            return {
                "blocks": Expected(("U8",), ((outputs, groups, 16),)),
                "scales": Expected(("U8",), ((outputs, groups),)),
            }
        if self._format in _NVFP4_NAMES:
            values_name, scale_name = _NVFP4_NAMES[self._format]
            return {
                values_name: Expected(("U8",), ((outputs, inputs // 2),)),
                "weight_scale": Expected(("F8_E4M3",), ((outputs, groups),)),
                scale_name: Expected(FLOATS, _ONE_NUMBER),
            }
        if self._format in ("awq", "gptq", "gptq_v2"):
            return {
                "qweight": Expected(
                    words, ((inputs, output_words) if self._format == "awq" else (input_words, outputs),)
                ),
                "qzeros": Expected(words, ((groups, output_words),)),
                "scales": Expected(FLOATS, ((groups, outputs),)),
                "g_idx": indices,
            }
        blocks = -(-outputs // scheme.block_height)
        grids: tuple[tuple[int, ...], ...] = (blocks, groups), (blocks, 1, groups, 1)  # The second is ModelOpt's.
        if groups == 1:
            grids += (outputs,), *_ONE_NUMBER
        values = {"weight": Expected(("F8_E4M3" if scheme.code == "fp8" else "I8",), ((outputs, inputs),))}
        if self._format == "packed":
            values = {"weight_packed": Expected(words, ((outputs, input_words),))}
        zeros = Expected(("I32", "I8", "F8_E4M3"), (*grids, (output_words, groups)), not scheme.has_zeros)
        return values | {self._scale_name: Expected(FLOATS, grids), "weight_zero_point": zeros, "weight_g_idx": indices}

    @property
    def _scale_name(self) -> str:
        return "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"  # Both are multiplied by.

    def _has(self, kind: str) -> bool:
        return f"{self._name}.{kind}" in self._tensors

    def _read(self, kind: str) -> np.ndarray:
        return self._tensors[f"{self._name}.{kind}"].read()

    def _quantise(self, scheme: Scheme) -> Stored:
        """Round to the nearest code, with a scale for each output."""
        weight, is_integer = self._read("weight"), scheme.code == "int8"
        values, scales = np.empty(weight.shape, np.int8 if is_integer else np.uint8), np.empty((len(weight), 1), "f4")
        for start in range(0, len(weight), step := _PIECE // self._inputs + 1):
            rows = slice(start, start + step)
            piece = weight[rows].astype(np.float32)
            scales[rows] = np.maximum(np.abs(piece).max(1, keepdims=True), 1e-30) / (127 if is_integer else 448)
            piece /= scales[rows]
            values[rows] = np.rint(piece) if is_integer else piece.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return Stored(values, scales)

    def _read_awq(self, scheme: Scheme) -> Stored:
        stored = self._read("qweight").view(np.uint8)
        values = np.empty((self._outputs // 8, 8, self._inputs // 2), np.uint8)
        for start in range(0, self._inputs, 256):  # In pieces that stay in the processor's cache.
            even, odd = stored[start : start + 256 : 2], stored[start + 1 : start + 256 : 2]
            halves = (even & 15 | odd << 4).T, (even >> 4 | odd & 0xF0).T
            for output, place in enumerate(_AWQ_PLACES):
                values[:, output, start // 2 : start // 2 + 128] = halves[place % 2][place // 2 :: 4]
        zeros = _nibbles(self._read("qzeros")).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1, self._outputs)
        return Stored(values.reshape(self._outputs, -1), self._read("scales").T, zeros.T)

    def _read_gptq(self, scheme: Scheme) -> Stored:
        zeros = self._read("qzeros").view(np.uint32)
        if scheme.format == "gptq":  # The writers subtract from the whole word, so a zero of 0 borrows from the next.
            zeros = zeros + np.uint32(0x11111111 if self._bits == 4 else 0x01010101)
        values = self._codes(_transposed(self._read("qweight")))
        return Stored(values, self._read("scales").T, self._zero_points(zeros).T)

    def _read_packed(self, scheme: Scheme) -> Stored:
        values = self._codes(self._read("weight_packed"))[:, : self._inputs * self._bits // 8]
        return Stored(values, *self._scales_and_zeros(scheme))

    def _read_scaled(self, scheme: Scheme) -> Stored:
        return Stored(self._read("weight"), *self._scales_and_zeros(scheme))

    def _read_nvfp4(self, scheme: Scheme) -> Stored:
        values_name, scale_name = _NVFP4_NAMES[scheme.format]
        scales = self._read("weight_scale")
        if scales.max() >= FP8_NAN:
            raise StartupError(f"{self._name}.weight_scale holds NaN or a negative number, which is no scale.")
        stored_scale = self._read(scale_name).astype(np.float32).reshape(1, 1)
        with np.errstate(divide="ignore", over="ignore"):
            scale = 1 / stored_scale if scheme.format == "ct_nvfp4" else stored_scale
        if not np.isfinite(scale).all():
            raise StartupError(f"{self._name}.{scale_name} is {stored_scale.item()}, which is no scale.")
        return Stored(self._read(values_name), scales, output_scales=scale.repeat(self._outputs, 0))

    def _input_scale(self) -> float:
        """An expert that calibration never chose may have none, or nonsense."""
        kind = next(filter(self._has, ("input_scale", "activation_scale")), None)
        if kind is None:
            return 0.0
        tensor = self._tensors[f"{self._name}.{kind}"]
        if tensor.type not in FLOATS or tensor.shape not in _ONE_NUMBER:
            return 0.0
        scale = tensor.read().astype(np.float32).item()
        return scale if 0 < scale < np.inf else 0.0

    def _scales_and_zeros(self, scheme: Scheme) -> tuple[np.ndarray, np.ndarray | None]:
        def for_each_output(grid: np.ndarray) -> np.ndarray:
            height = scheme.block_height if len(grid) > 1 else self._outputs
            return np.repeat(grid.reshape(len(grid), -1), height, 0)[: self._outputs]

        zeros = self._read("weight_zero_point") if self._has("weight_zero_point") else None
        if zeros is not None and zeros.dtype == np.int32:
            zeros = self._zero_points(_transposed(zeros)).T[: self._outputs]
        elif zeros is not None:
            zeros = for_each_output(zeros) + (8 if scheme.code == "int4" else 0)
        return for_each_output(self._read(self._scale_name)), zeros

    def _codes(self, words: np.ndarray) -> np.ndarray:
        """Words hold unsigned values. Ours are signed if they have 8 bits."""
        return words.view(np.uint8) if self._bits == 4 else (words.view(np.uint8) ^ 128).view(np.int8)

    def _zero_points(self, words: np.ndarray) -> np.ndarray:
        return (_nibbles(words) if self._bits == 4 else self._codes(words))[:, : self._outputs]

    def _sort_columns(self, stored: Stored, scheme: Scheme) -> Stored:
        kind = next(filter(self._has, ("g_idx", "weight_g_idx")), None)
        if kind is None or ((groups := self._read(kind)) < 0).all():
            return stored._replace(order=np.arange(self._inputs)) if scheme.is_permuted else stored
        order = np.argsort(groups, kind="stable") if scheme.is_permuted else np.arange(self._inputs)
        if not np.array_equal(groups[order], np.arange(self._inputs) // self._group_size):
            raise StartupError(
                f"{self._name}.{kind} disagrees with the group size or act-order in quantization_config."
            )
        if not scheme.is_permuted:
            return stored
        values = np.empty(stored.values.shape, stored.values.dtype)
        for start in range(0, len(values), step := _PIECE // self._inputs + 1):
            piece = stored.values[start : start + step]
            piece = (_nibbles(piece) if self._bits == 4 else piece).take(order, 1)
            values[start : start + step] = piece[:, 0::2] | piece[:, 1::2] << 4 if self._bits == 4 else piece
        return stored._replace(values=values, order=order)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    halves = packed.view(np.uint8)
    return np.stack([halves & 15, halves >> 4], -1).reshape(len(packed), -1)


def _transposed(words: np.ndarray) -> np.ndarray:
    result = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), 64):  # In pieces that stay in the processor's cache.
        result[:, start : start + 64] = words[start : start + 64].T
    return result
