"""A model between its blueprint and its weights: its kernels are chosen, and its checkpoint is open but not read."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.checkpoints.accounting import account_for_every_tensor
from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.random_weights import randomise_weights
from jaxserve.checkpoints.tensor_files import Tensor
from jaxserve.errors import StartupError
from jaxserve.files.heartbeat import beating
from jaxserve.files.identity import ModelIdentity, digest, weights_digest
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import weights_of
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import find_modules
from jaxserve.runtime.execution.adapter_slots import empty_the_slots, slots_of
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.served_models import LoadedModel
from jaxserve.runtime.startup.sizing import total_bytes


class Remembered(NamedTuple):
    """What is known of a model's weights that an earlier core has kept."""

    name: str
    layout: str


class OpenedModel:
    """Programs are compiled for `member` while its weights are abstract, and `load` then fills them in."""

    def __init__(
        self,
        blueprint: Blueprint,
        build: Callable[[Blueprint], Decoder],
        on_progress: Callable[[], None],
        *,
        is_first: bool,
        remembered: Remembered | None = None,
    ) -> None:
        """The first core has a long compile ahead, so it checks the checkpoint now. Kept weights need no file."""
        self.remembered = remembered
        self._tensors = None if remembered else _open(blueprint, on_progress)
        self._weights_when_opened = _name_the_weights(blueprint) if is_first and not remembered else None
        if self._tensors is not None:
            blueprint = blueprint.knowing(self._tensors)
        self.member = LoadedModel(blueprint, build(blueprint))
        # The same weights, without any that a draft and its target will come to share.
        self._own = nnx.clone(self.member.model, variables=False)
        if is_first and self._tensors is not None:
            account_for_every_tensor(self._own, self._tensors)
        self._variables = _fixed_variables(self._own)
        self.abstract: list[jax.ShapeDtypeStruct] = [variable.get_value() for variable in self._variables]
        if remembered and remembered.layout != self._describe_layout():  # A kernel has fallen back since.
            self.remembered = None
            self._tensors = _open(blueprint, on_progress)

    @property
    def weights(self) -> list[jax.Array]:
        """Those of `abstract`, once they are loaded."""
        return [variable.get_value() for variable in self._variables]

    @property
    def bytes_to_read(self) -> int:
        return 0 if self._tensors is None else total_bytes(weights_of(self._own))

    def load(self, advance: Callable[[int], None]) -> None:
        if self._tensors is None:
            randomise_weights(self._own)
        else:
            load_weights(self._own, self._tensors, advance)
        empty_the_slots(self._own)

    def set_weights(self, arrays: Iterable[jax.Array | jax.ShapeDtypeStruct]) -> None:
        for variable, array in zip(self._variables, arrays, strict=True):
            variable.set_value(array)
        empty_the_slots(self._own)

    def to_remember(self) -> Remembered:
        return Remembered(self.identify().weights, self._describe_layout())

    def identify(self) -> ModelIdentity:
        """Once the weights are loaded, so that files which were replaced meanwhile are noticed."""
        blueprint, model = self.member
        layout = model.layout
        schemes = [stack.scheme for stack in find_modules(model, Matrices)]
        weights = self.remembered.name if self.remembered else _name_the_weights(blueprint)
        if self._weights_when_opened not in (None, weights):
            raise StartupError(f"The weights in {blueprint.files.folder} changed during start-up. Start again.")
        return ModelIdentity(
            weights=weights,
            config=digest([repr((blueprint.family, model.config, blueprint.pooler, schemes)).encode()]),
            dtype=jnp.dtype(layout.dtype).name,
            layout=digest([repr((layout.mesh.size, layout.expert_parallel, layout.backend)).encode()]),
        )

    def _describe_layout(self) -> str:
        arrays = [(array.shape, array.dtype, array.sharding.spec) for array in self.abstract]
        layout = self._own.layout
        return digest([repr((layout.mesh.size, layout.backend, arrays)).encode()])


def _fixed_variables(model: Decoder) -> list[nnx.Variable]:
    """All but the adapters' slots, which are each core's own to write."""
    slots = set(map(id, slots_of(model)))
    variables = {id(node): node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}
    return [variable for variable in variables.values() if id(variable.get_value()) not in slots]


def _open(blueprint: Blueprint, on_progress: Callable[[], None]) -> Mapping[str, Tensor] | None:
    if blueprint.args.load_format == "dummy":
        return None
    with beating(on_progress) if blueprint.files.repository else nullcontext():
        tensors = blueprint.open_tensors()
    if blueprint.is_mtp_head and not tensors:
        raise StartupError("This checkpoint has no mtp tensors. Use ngram or draft_model in speculative_config.")
    return tensors


def _name_the_weights(blueprint: Blueprint) -> str:
    files = blueprint.files
    if blueprint.args.load_format == "dummy":
        return "random"
    return Path(files.folder).name if files.repository else weights_digest(files)  # The hub's is a commit.
