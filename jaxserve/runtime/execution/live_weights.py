"""Takes new weights from a trainer in the same process. They go from device to device, and no program changes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.checkpoints.packing import in_kernel_layout, plain_stacks
from jaxserve.errors import InvalidRequestError
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import weights_of
from jaxserve.models.layers.linear import Matrices
from jaxserve.runtime.execution.runner import Runner

_ADAPTERS = "low_rank"
_NOT_TRAINED = "taps.", "tower."


class LiveWeights:
    """The first model is the one that is served. Another that drafts for it may share some of its weights."""

    def __init__(self, models: list[Decoder], runners: list[Runner]) -> None:
        self._models, self._runners = models, runners
        self._staged: list[tuple[nnx.Variable[Any], jax.Array]] = []

    def stage(self, state: Any) -> None:
        """Check and copy, on the caller's thread, while the old weights still serve."""
        nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(self._models[0])}
        nodes = {name: node for name, node in nodes.items() if not name.startswith(_NOT_TRAINED)}
        ours = {name: node for name, node in nodes.items() if isinstance(node, nnx.Variable) and _ADAPTERS not in name}
        expected = {name: variable.get_value() for name, variable in ours.items()}
        # A trainer's matrices are in the plain form, whatever the layout of this engine's kernel.
        owners = {name: node for name, node in nodes.items() if isinstance(node, Matrices)}
        for name, matrices in owners.items():
            expected |= {f"{name}.{part}": stack for part, stack in plain_stacks(matrices).items()}
        given = _by_name(state)
        _check(given, expected)
        staged = []
        for name, variable in ours.items():
            # A copy, since the trainer's next step may donate its own arrays.
            array = jax.device_put(given[name].astype(expected[name].dtype), expected[name].sharding, may_alias=False)
            owner, _, part = name.rpartition(".")
            if owner in owners and part in owners[owner].form.parts():
                array = in_kernel_layout(owners[owner], part, array)
            staged.append((variable, jax.block_until_ready(array)))
        self._staged = staged

    def commit(self) -> None:
        """Between steps, on the core's thread."""
        staged, self._staged = self._staged, []
        for variable, array in staged:
            variable.set_value(array)
        if staged:
            for model, runner in zip(self._models, self._runners, strict=True):
                runner.weights, runner.head_weights = weights_of(model), weights_of(model.head)


def _by_name(state: Any) -> dict[str, Any]:
    state = nnx.state(state) if isinstance(state, nnx.Module) else state
    if not isinstance(state, Mapping):
        raise InvalidRequestError.expected("state", "a model, or its nnx.state", state)
    leaves = jax.tree.leaves_with_path(dict(state), is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf.get_value()
        if isinstance(leaf, nnx.Variable)
        else leaf
        for path, leaf in leaves
    }


def _check(given: dict[str, Any], ours: dict[str, jax.Array]) -> None:
    def fits(new: Any, old: jax.Array) -> bool:
        if getattr(new, "shape", None) != old.shape:
            return False
        return new.dtype == old.dtype or all(jnp.issubdtype(array.dtype, jnp.floating) for array in (new, old))

    problems = {
        "holds an adapter, which must be saved and named in a LoRARequest": [
            name for name in given if _ADAPTERS in name
        ],
        "lacks weights": [name for name in ours if name not in given],
        "has weights that this model lacks": [name for name in given if name not in ours],
        "has weights of another shape or type": [n for n in ours if n in given and not fits(given[n], ours[n])],
    }
    for problem, names in problems.items():
        if names:
            raise InvalidRequestError(
                f"This state {problem}, such as {names[0]} ({len(names)} in all). Pass the state of a model from "
                "jaxserve.training.load_model, loaded with the engine's tensor_parallel_size and quantization.",
                "state",
            )
