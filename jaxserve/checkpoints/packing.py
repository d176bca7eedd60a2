"""Brings a stack of matrices that is on the devices, in the plain form, to the layout of the model's kernel."""

import jax
import numpy as np

from jaxserve.checkpoints.sinks import Arena, Sink, own_places
from jaxserve.models.layers.linear import Matrices
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul


def plain_stacks(matrices: Matrices) -> dict[str, jax.ShapeDtypeStruct]:
    """As a trainer has them."""
    return {part: stack.get_value() for part, stack in matrices.declare(XlaMatmul()).items()}


def in_kernel_layout(matrices: Matrices, part: str, plain: jax.Array) -> jax.Array:
    layout = matrices.source.scope.layout
    kernel = layout.backend.matmul
    if kernel.keeps_plain_form:
        return plain
    # Only a CPU's kernel has a layout of its own, so the arrays are in the host's memory already.
    sink = Sink(matrices.declare(kernel)[part].get_value(), Arena())
    shares = {share.device: share.data for share in plain.addressable_shards}
    with jax.transfer_guard("allow"):
        for place, device in own_places(layout.mesh).items():
            with sink.piece(place, ()) as packed:
                kernel.pack(matrices.form, part, np.asarray(shares[device]), packed)
        return sink.finish()
