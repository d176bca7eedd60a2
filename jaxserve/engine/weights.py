"""Changes what a running engine serves. A request ends on the weights that it began with."""

import asyncio
import logging
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec.structs import asdict

from jaxserve.engine.cores.launcher import Recipe, new_generation
from jaxserve.engine.cores.thread import CoreThread
from jaxserve.engine.recovery.supervisor import Supervisor
from jaxserve.engine.replicas.replicas import Replicas
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, StartupError, brief
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import CoreInfo, Reset
from jaxserve.protocol.stores import Stores
from jaxserve.protocol.weights_manifest import has_room_for

logger = logging.getLogger(__name__)


async def update(replicas: Replicas, state: Any) -> None:
    """Requests that were paused by `sleep` cannot end first, and their caller has chosen to carry them over."""
    [supervisor] = replicas.supervisors
    async with nullcontext() if supervisor.is_asleep else replicas.drained():
        core = supervisor.launcher.core
        if not isinstance(core, CoreThread) or not core.weights:
            raise EngineUnavailableError(str(supervisor.failure or "The engine was shut down."))
        await asyncio.to_thread(core.weights.stage, state)
        await reset(supervisor, empties_store=True)


async def forget_prefixes(replicas: Replicas) -> None:
    for supervisor in replicas.supervisors:
        await reset(supervisor, empties_store=True)
        replicas.router.forget(supervisor.number)


async def reset(supervisor: Supervisor, *, asleep: bool | None = None, empties_store: bool = False) -> None:
    """Empty the core's caches. Without `asleep`, it stays as it was."""

    async def rebuild() -> None:
        supervisor.is_asleep = supervisor.is_asleep if asleep is None else asleep
        if not await supervisor.launcher.reset(Reset(asleep=supervisor.is_asleep, empties_store=empties_store)):
            _, details = await supervisor.launcher.bury()
            raise EngineUnavailableError(f"The core failed while it rebuilt its caches.\n{details}")

    await supervisor.interrupt(rebuild)


async def reload(replicas: Replicas, files: ModelFiles, expected: CoreInfo) -> None:
    """Replace each core with one that has another checkpoint. The first proves it, or goes back to what it had."""
    async with replicas.drained():
        first, *others = sorted(replicas.supervisors, key=lambda supervisor: not supervisor.is_open)
        await first.interrupt(partial(_prove, replicas.recipe, first, files, expected))
        await asyncio.gather(*map(_restart, others))
        for supervisor in replicas.supervisors:
            replicas.router.forget(supervisor.number)
    logger.info("The weights are now those of %s.", brief(files.folder))


async def _restart(supervisor: Supervisor) -> None:
    try:
        await supervisor.interrupt(supervisor.launcher.restart)
    except (EngineUnavailableError, StartupError, OSError) as error:  # It keeps trying, with the new files.
        logger.error("Replica %d has not reloaded: %s", supervisor.number, error)


async def _prove(recipe: Recipe, supervisor: Supervisor, files: ModelFiles, expected: CoreInfo) -> None:
    """The old weights stay in the host's memory to go back to, if there is room for both."""
    unused: Stores | None
    if recipe.stores and not has_room_for(os.fstat(recipe.stores.weights).st_size):
        unused, recipe.stores = recipe.stores, recipe.stores.with_empty_weights()
        await _free_weights(unused)
    stores = recipe.stores and recipe.stores.with_empty_weights()
    trial = replace(recipe, files=files, options=recipe.options | {"load_format": "auto"}, identity=None, stores=stores)
    trial.generation = new_generation()
    unused = trial.stores
    try:
        info = await _try(trial, supervisor, expected)
        unused, recipe.stores = recipe.stores, trial.stores
        recipe.files, recipe.options, recipe.identity = trial.files, trial.options, info.identity
        recipe.generation = trial.generation
    finally:
        await _free_weights(unused)


async def _free_weights(stores: Stores | None) -> None:
    """Beside the engine's thread, since the kernel may take seconds over many gigabytes."""
    if stores:
        await asyncio.to_thread(os.close, stores.weights)


async def _try(trial: Recipe, supervisor: Supervisor, expected: CoreInfo) -> CoreInfo:
    try:
        info = await supervisor.launcher.restart(trial)
        found, wanted = asdict(info), asdict(expected)
        if name := next((name for name in wanted if name != "identity" and found[name] != wanted[name]), None):
            raise StartupError(f"It is another model: its {name} is {found[name]}, and not {wanted[name]}.")
        if info.identity.code != expected.identity.code:
            raise StartupError("jaxserve was upgraded while it served. Start the engine again.")
    except (StartupError, OSError) as error:
        await supervisor.launcher.bury()
        raise InvalidRequestError(
            f"The weights are unchanged, since this checkpoint was refused. {error}", "path"
        ) from error
    return info
