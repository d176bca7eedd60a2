"""Changes what a running engine serves. Live sequences are replayed, as after a fault, so no stream loses a token."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec.structs import asdict

from jaxserve.engine.core_thread import CoreThread
from jaxserve.engine.replicas import Replicas
from jaxserve.engine.supervisor import Supervisor
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, StartupError, brief
from jaxserve.messages import CoreInfo
from jaxserve.model_files import ModelFiles

logger = logging.getLogger(__name__)


def stage_weights(supervisor: Supervisor, state: Any) -> None:
    """On the caller's thread. The core takes them up at its next reset."""
    core = supervisor.launcher.core
    if not isinstance(core, CoreThread) or not core.weights:
        raise EngineUnavailableError(str(supervisor.failure or "The engine was shut down."))
    core.weights.stage(state)


async def reset(supervisor: Supervisor, *, asleep: bool | None = None) -> None:
    """Empty the core's caches. Without `asleep`, it stays as it was."""

    async def errand() -> None:
        supervisor.is_asleep = supervisor.is_asleep if asleep is None else asleep
        if not await supervisor.launcher.reset(asleep=supervisor.is_asleep):
            _, details = await supervisor.launcher.bury()
            raise EngineUnavailableError(f"The core failed while it rebuilt its caches.\n{details}")

    await supervisor.interrupt(errand)


class Reloader:
    """Replaces each core with one that has another checkpoint's weights."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._turn = replicas, asyncio.Lock()

    async def reload(self, files: ModelFiles, expected: CoreInfo) -> None:
        """The first replica proves the checkpoint. If it cannot, it goes back to the weights that it had."""
        async with self._turn:
            supervisors = sorted(self._replicas.supervisors, key=lambda supervisor: not supervisor.is_open_to_all)
            await supervisors[0].interrupt(partial(self._prove, supervisors[0], files, expected))
            self._replicas.router.forget(supervisors[0].number)
            for supervisor in supervisors[1:]:
                try:
                    await supervisor.interrupt(supervisor.launcher.restart)
                except (EngineUnavailableError, StartupError, OSError) as error:  # It keeps trying, with the new files.
                    logger.error("Replica %d has not reloaded: %s", supervisor.number, error)
                self._replicas.router.forget(supervisor.number)
        logger.info("The weights are now those of %s.", brief(files.folder))

    async def _prove(self, supervisor: Supervisor, files: ModelFiles, expected: CoreInfo) -> None:
        recipe, launcher = self._replicas.recipe, supervisor.launcher
        trial = replace(recipe, files=files, options=recipe.options | {"load_format": "auto"})
        try:
            found, wanted = asdict(await launcher.restart(trial)), asdict(expected)
            if name := next((name for name in wanted if found[name] != wanted[name]), None):
                raise StartupError(f"It is another model: its {name} is {found[name]}, and not {wanted[name]}.")
        except (StartupError, OSError) as error:
            await launcher.bury()
            raise InvalidRequestError(
                f"The weights are unchanged, since this checkpoint was refused. {error}", "path"
            ) from error
        recipe.files, recipe.options = trial.files, trial.options
