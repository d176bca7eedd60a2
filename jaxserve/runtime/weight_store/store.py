"""A core's view of its host's store of weights. The first core to load a model fills it, and later ones read it."""

import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

import cloudpickle
import jax

from jaxserve.checkpoints.sinks import Arena
from jaxserve.config import EngineArgs
from jaxserve.config.machine import available_memory
from jaxserve.errors import StartupError
from jaxserve.protocol.host_identity import digests_of_files
from jaxserve.protocol.stores import Stores, locked
from jaxserve.protocol.weights_manifest import Manifest, has_room_for, is_sealed, read_manifest, seal
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.opening import OpenedModel, Remembered
from jaxserve.runtime.weight_store import mapping
from jaxserve.runtime.weight_store.arrays import PIECE_BYTES, StoredArrays

logger = logging.getLogger(__name__)


class _KeptModel(NamedTuple):
    blueprint: Blueprint
    """With all that the files said, since they may be gone."""
    remembered: Remembered
    start: int


class WeightStore:
    """Without `stores`, it is empty and keeps nothing."""

    def __init__(self, stores: Stores | None, args: EngineArgs) -> None:
        self._stores = stores
        self._args = args
        self._models: list[_KeptModel] = []
        self.is_used_in_place = False
        """Whether it is full, and this core's weights will take no memory of their own."""
        self._open()

    def blueprint(self) -> Blueprint | None:
        """That of the kept model and its draft, with the options as the front has settled them since."""
        if not self._models:
            return None
        target, *drafts = (model.blueprint for model in self._models)
        before = asdict(target.args)
        settled = {name: value for name, value in asdict(self._args).items() if value != before[name]}
        draft = replace(drafts[0], args=replace(drafts[0].args, **settled)) if drafts else None
        return replace(target, args=self._args, draft=draft)

    def remembered(self, number: int) -> Remembered | None:
        """Of the target, which is number 0, or of its draft."""
        return self._models[number].remembered if self._models else None

    def load(self, opened: list[OpenedModel], advance: Callable[[int], None]) -> None:
        """Give each model its weights: from here if they are here, and otherwise from its files."""
        from_files = sum(model.bytes_to_read for model in opened)
        if from_files and _is_on_the_host(opened) and is_sealed(self._stores) and not has_room_for(from_files):
            raise StartupError(
                "The weights in memory are for other code or kernels than this core has, and there is no room for a "
                "second copy. Start the engine again."
            )
        for number, model in enumerate(opened):
            if model.remembered:
                self._restore(model, self._models[number].start, lambda: advance(0))
            else:
                model.load(advance)

    def keep(self, opened: list[OpenedModel], on_progress: Callable[[], None]) -> None:
        """Fill the store with these loaded models, unless it is full, or another core is filling it."""
        if not self._stores:
            return
        try:
            with locked(self._stores.weights, wait=False):
                if not is_sealed(self._stores):
                    self._fill(self._stores.weights, opened, on_progress)
        except BlockingIOError:
            return

    def _open(self) -> None:
        if not (self._stores and (manifest := read_manifest(self._stores))):
            return
        self._models = cloudpickle.loads(manifest.models)
        self._mapped = mapping.map_read_only(self._stores.weights)
        mapping.populate(self._mapped)
        # Another node's memory would slow every step, so a replica that is pinned there makes a copy.
        nodes = manifest.numa_nodes
        self.is_used_in_place = nodes is not None and not (nodes and set(nodes).isdisjoint(mapping.numa_nodes()))

    def _restore(self, model: OpenedModel, start: int, on_progress: Callable[[], None]) -> None:
        stored = StoredArrays(model.abstract, start)
        if self.is_used_in_place:
            model.set_weights(stored.adopt(self._mapped))
        else:
            model.set_weights(stored.copy_out(self._mapped, Arena() if _is_on_the_host([model]) else None, on_progress))

    def _fill(self, descriptor: int, opened: list[OpenedModel], on_progress: Callable[[], None]) -> None:
        is_moved = _is_on_the_host(opened)
        layouts = _lay_out(opened)
        size = layouts[-1].end + -layouts[-1].end % mapping.HUGE_PAGE_BYTES
        manifest = self._describe(opened, layouts)
        are_spoilt = False
        try:
            os.ftruncate(descriptor, 0)  # A core may have died as it wrote.
            if not (available_memory() > 2 * PIECE_BYTES if is_moved else has_room_for(size)):
                raise MemoryError("too little of it is free")
            os.ftruncate(descriptor, size)
            are_spoilt = is_moved
            for model, stored in zip(opened, layouts, strict=True):
                write = stored.move_in if is_moved else stored.copy_in
                write(model.weights, descriptor, on_progress)
            seal(descriptor, manifest)
        except (OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
            os.ftruncate(descriptor, 0)
            logger.warning(
                "The weights (%.1f GiB) are not kept in the host's memory (%s), so a new core will read the model's "
                "files again. Leave those as they are.",
                size / 2**30,
                error,
            )
            for model in opened if are_spoilt else []:
                model.set_weights(model.abstract)
                model.load(lambda _: on_progress())
            return
        if is_moved:
            self._open()
            for model, stored in zip(opened, layouts, strict=True):
                model.set_weights(stored.adopt(self._mapped))

    def _describe(self, opened: list[OpenedModel], layouts: list[StoredArrays]) -> Manifest:
        models = [
            _KeptModel(model.member.blueprint, model.to_remember(), stored.start)
            for model, stored in zip(opened, layouts, strict=True)
        ]
        return Manifest(
            models=cloudpickle.dumps(models),  # A blueprint's rules of quantisation are closures.
            digests=digests_of_files(self._args, models[0].blueprint.files) if self._args.nnodes > 1 else {},
            numa_nodes=mapping.numa_nodes() if _is_on_the_host(opened) else None,
        )


def _lay_out(opened: list[OpenedModel]) -> list[StoredArrays]:
    layouts: list[StoredArrays] = []
    for model in opened:
        layouts.append(StoredArrays(model.abstract, start=layouts[-1].end if layouts else 0))
    return layouts


def _is_on_the_host(opened: list[OpenedModel]) -> bool:
    return opened[0].member.model.layout.backend.defaults.has_host_memory
