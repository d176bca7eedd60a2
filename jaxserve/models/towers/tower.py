"""What every tower has in common. It works on one slice of a picture at a time, so that it can stop anywhere.

Between slices, the picture's state lies in `PictureMemory`. Every slice takes one stage before any takes the next:

    begin      embed the pixels                      and make layer 0's queries, keys and values
    advance    attend and feed forward in layer n    and make layer n + 1's
    merge      turn patches into tokens, and put them among the outputs

Later slices still read layer n's keys while earlier ones write layer n + 1's, so odd and even layers have a half each.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import Rows
from jaxserve.models.caches import PictureMemory
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.basic import Hidden
from jaxserve.models.layers.rope import Rope
from jaxserve.models.sharding import Layout
from jaxserve.models.tensor_names import View
from jaxserve.models.towers.config import Sources, TowerConfig
from jaxserve.models.towers.layers import TowerLayer
from jaxserve.models.towers.patches import Slice
from jaxserve.models.weights import Entry, Schemes, Scope
from jaxserve.pallas_kernels.rowwise_xla import Rotation
from jaxserve.pallas_kernels.whole_attention_xla import Reach

type Pixels = Float[Array, "patches size size 3"]

_WRAPPERS = re.compile(r"^model\.|(?<=^vision_tower\.)vision_model\.")


class Tower(nnx.Module):
    """A family subclasses this."""

    MODEL_TYPES: ClassVar[tuple[str, ...]]
    """Those of the whole models that have it."""
    DEFAULTS: ClassVar[dict[str, Any]]
    """What transformers takes for a key that vision_config lacks."""
    MODULES: ClassVar[tuple[str, ...]]
    """How the names of its tensors begin."""
    LAYER: ClassVar[str]

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        raise NotImplementedError

    @classmethod
    def name_of(cls, tensor: str) -> str | None:
        """The name by which its modules know one of the checkpoint's tensors. None for one that is not theirs."""
        name = _WRAPPERS.sub("", _WRAPPERS.sub("", tensor))
        return name if name.startswith(cls.MODULES) and not name.endswith(".inv_freq") else None

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        """A convolution whose stride is its size is a matrix."""
        return {tensor: View(shape=(shape[0], -1)) if len(shape) > 2 else View()}

    def __init__(self, config: TowerConfig, layout: Layout, schemes: Schemes) -> None:
        def only_if_stored_so(module: str, *, keep_unquantised: bool) -> Any:
            return schemes(module, keep_unquantised=True)

        self.config = config
        # Some towers' activations outgrow float16.
        dtype = jnp.bfloat16 if layout.dtype == jnp.float16 else layout.dtype
        self.layout = replace(layout, dtype=dtype, adapter_slots=0)
        root = Scope(config=config.layers, layout=self.layout, schemes=only_if_stored_so)
        numbers = tuple(range(len(config.layers.layers)))
        self.layers = self.make_layers(replace(root / self.LAYER, layers=numbers)) if numbers else None
        self.make_ends(root)

    def make_layers(self, scope: Scope) -> TowerLayer:
        raise NotImplementedError

    def make_ends(self, root: Scope) -> None:
        """Add the modules that come before the layers, and those that come after."""
        raise NotImplementedError

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        raise NotImplementedError

    def rotation(self, part: Slice) -> Rotation | None:
        return None

    def to_tokens(self, hidden: Float[Array, "tokens patches hidden"], rows: Rows) -> Hidden:
        """From the last layer's output."""
        raise NotImplementedError

    def tap_to_tokens(self, hidden: Float[Array, "tokens patches hidden"], tap: Entry, rows: Rows) -> Hidden:
        raise NotImplementedError

    def declare_memory(self, *, tokens: int, cells: int) -> PictureMemory:
        """For a picture of up to so many tokens, and the outputs of `cells` tokens."""
        layout, sizes = self.layout, self.config.layers
        patches = tokens * self.config.merge**2
        query_heads, kv_heads = KeyValueSpec.of(sizes).place_heads(layout)

        def heads(*shape: int) -> Any:
            sharding = layout.sharding(None, "heads")
            return jax.ShapeDtypeStruct((*shape, sizes.head_dim), layout.operand_dtype, sharding=sharding)

        everywhere: Any = partial(jax.ShapeDtypeStruct, sharding=layout.sharding())
        return PictureMemory(
            outputs=everywhere((1 + len(self.config.taps), cells, self.config.output_size), layout.operand_dtype),
            hidden=everywhere((patches, sizes.hidden_size), jnp.float32),
            queries=heads(patches, query_heads.size),
            keys=heads(2 * patches, kv_heads.size),
            values=heads(2 * patches, kv_heads.size),
        )

    def begin(self, memory: PictureMemory, part: Slice, pixels: Pixels) -> PictureMemory:
        return self._hand_on(memory, part, self.embed(pixels, part), 0)

    def advance(self, memory: PictureMemory, part: Slice, layer: Int[Array, ""]) -> PictureMemory:
        assert self.layers
        sizes = self.config.layers
        sees_all = jnp.asarray(np.isin(np.arange(len(sizes.layers)), self.config.full_layers))[layer]
        starts, key_spans = part.runs(sees_all)
        attended = self.layout.backend.whole_attention(
            _rows_of(memory.queries, part),
            memory.keys,
            memory.values,
            starts,
            key_spans=key_spans + layer % 2 * len(memory.hidden),
            reach=Reach(),
            scale=sizes.attention_scale or sizes.head_dim**-0.5,
            dtype=self.layout.operand_dtype,
        )
        hidden = _rows_of(memory.hidden, part)
        hidden = self.layers.finish(hidden, attended.reshape(len(hidden), -1), layer, part.patches)
        return self._hand_on(memory, part, hidden, layer + 1)

    def merge(self, memory: PictureMemory, part: Slice, cells: Array, tap: Array | None) -> PictureMemory:
        """`cells` say where each token goes among the outputs. Padding has one past the last."""
        hidden = _rows_of(memory.hidden, part).reshape(part.size, part.merge**2, -1)
        tokens = self.to_tokens(hidden, part.tokens) if tap is None else self.tap_to_tokens(hidden, tap, part.tokens)
        place = memory.outputs.at[0 if tap is None else 1 + tap, cells]
        return memory._replace(outputs=place.set(tokens.astype(memory.outputs.dtype), mode="drop"))

    def axial_rotation(self, part: Slice, by_row: np.ndarray, by_column: np.ndarray) -> Rotation:
        """The first half of the pairs turn with a patch's row, at these frequencies, and the rest with its column."""
        rope = Rope(frequencies=(*by_row.tolist(), *by_column.tolist()), magnitude=1.0, context_length=0)
        axes = (0,) * len(by_row) + (1,) * len(by_column)
        return rope.along_axes(part.positions(), axes, self.layout.backend.rowwise)

    def _hand_on(self, memory: PictureMemory, part: Slice, hidden: Hidden, layer: Entry) -> PictureMemory:
        """Keep what `layer` needs of this slice. After the last layer, no row is real."""
        memory = memory._replace(hidden=_with_rows(memory.hidden, hidden, part.first_patch))
        if not self.layers:
            return memory
        last = len(self.config.layers.layers) - 1
        rows = Rows(jnp.where(layer <= last, part.num_real * part.merge**2, 0))
        queries, keys, values = self.layers.project(hidden, jnp.minimum(layer, last), rows, self.rotation(part))
        in_own_half = part.first_patch + layer % 2 * len(memory.hidden)
        return memory._replace(
            queries=_with_rows(memory.queries, queries, part.first_patch),
            keys=_with_rows(memory.keys, keys, in_own_half),
            values=_with_rows(memory.values, values, in_own_half),
        )


def channels_first(pixels: Pixels) -> Float[Array, "patches inputs"]:
    """In the order of a convolution's weights."""
    return pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)


def _rows_of(array: Array, part: Slice) -> Array:
    return lax.dynamic_slice_in_dim(array, part.first_patch, part.num_patches, allow_negative_indices=False)


def _with_rows(array: Array, rows: Array, first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows.astype(array.dtype), first, 0, allow_negative_indices=False)
