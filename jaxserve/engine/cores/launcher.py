"""Brings a replica's cores up: the first, a standby for quick recovery, and replacements with bounded back-off."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.config.engine import MAY_GIVE_WAY
from jaxserve.engine.cores.link import CoreLink
from jaxserve.engine.cores.placement import Placement
from jaxserve.engine.cores.process import CoreProcess
from jaxserve.engine.cores.thread import CoreThread
from jaxserve.engine.cores.watchdog import Watchdog
from jaxserve.errors import EngineUnavailableError, StartupError
from jaxserve.files.identity import ModelIdentity
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Cause, CheckingKernel, CoreInfo, Ready, Refused, Reset, Start
from jaxserve.protocol.stores import Stores
from jaxserve.protocol.weights_manifest import has_room_for, is_sealed

logger = logging.getLogger(__name__)

_RETRY_DELAYS = (0.0, 0.0, 0.5, 1.0, 2.0, 4.0)
_KERNEL_CHECK_SECONDS = 300
_STANDBY_RETRY_SECONDS = 10
_REPLAY_SECONDS = 2.0
"""For at most this long, a new core's replay has the processors to itself, and the next standby waits."""
_FIRST_START_SECONDS = 900
"""Of silence. It must cover the compiling of the largest program."""


def new_generation() -> int:
    return secrets.randbits(63)


@dataclass(kw_only=True)
class Recipe:
    """What the next core starts with. All replicas share one."""

    options: dict[str, Any]
    trace_file: str | None
    in_process: bool = False
    stores: Stores | None = None
    files: ModelFiles | None = None
    draft_files: ModelFiles | None = None
    device: str | None = None
    identity: ModelIdentity | None = None
    generation: int = field(default_factory=new_generation)

    def start_message(self, *, is_first: bool) -> Start:
        assert self.files
        return Start(
            args=dict(self.options),
            files=self.files,
            draft_files=self.draft_files,
            is_first=is_first,
            identity=self.identity,
            trace_file=self.trace_file,
            stores=self.stores,
            generation=self.generation,
        )

    def pin(self, info: CoreInfo) -> None:
        """Hold every later core to the choices that this one made."""
        self.device, self.identity = info.device, info.identity
        self.options |= {
            "num_gpu_blocks_override": info.num_pages,
            "kv_cache_memory_bytes": None,
            "max_model_len": info.max_model_len,
            "max_num_seqs": info.max_num_seqs,
            "attention_backend": info.attention_backend,
            "matmul_backend": info.matmul_backend,
        }

    def give_way(self, check: CheckingKernel) -> bool:
        """Do without what a core was checking as it died. Returns False if the options insist on it."""
        value = self.options[check.option]
        if value not in MAY_GIVE_WAY or value == check.instead:
            return False
        self.options[check.option] = check.instead
        return True

    def objection_to(self, info: CoreInfo) -> str | None:
        """Why a core would not give the answers that the first one did."""
        if self.device not in (None, info.device):  # Without its GPU, JAX may take the CPU.
            return f"This core found {info.device}, and the first had {self.device}."
        if self.identity and (changed := self.identity.differences(info.identity)):
            return (
                f"The model's {' and '.join(changed)} changed on disk while it was served, so its streams cannot go "
                "on. Put the files back, or start the engine again."
            )
        return None


class Launcher:
    def __init__(self, recipe: Recipe, placement: Placement, watchdog: Watchdog) -> None:
        self.placement = placement
        self.core: CoreLink | None = None
        self.silence_limit: float | None = None
        """While a core is coming up, the seconds for which it may show no progress."""
        self.start_seconds = 0.0
        self.adaptable: dict[str, tuple[int, int]] = {}
        self._recipe, self._watchdog = recipe, watchdog
        self._standby: CoreLink | None = None
        self._standbys_stores: Stores | None = None
        self._standby_died_at = self._next_standby_at = self._replaced_at = -math.inf

    def prepare_standby(self) -> None:
        recipe = self._recipe
        if self._standby or recipe.in_process or time.monotonic() < self._next_standby_at:
            return
        has_prefill = any(step.num_tokens > len(step.ids) for step in self._watchdog.in_flight)
        if has_prefill and time.monotonic() < self._replaced_at + _REPLAY_SECONDS:
            return
        try:
            self._standby = self._spawn(recipe)
        except OSError as error:
            logger.warning("No standby core could be started: %s", error)
            self._next_standby_at = time.monotonic() + _STANDBY_RETRY_SECONDS
            return
        self._standbys_stores = recipe.stores
        # Several hosts start together, and a core that reads the files must read them when it takes over.
        if recipe.identity and recipe.options["nnodes"] == 1 and is_sealed(recipe.stores) and has_room_for(0):
            self._standby.prepare(recipe.start_message(is_first=False))

    async def bury_dead_standby(self) -> None:
        """So that `prepare_standby` starts another. One that keeps dying is tried only now and then."""
        standby = self._standby
        if standby and standby.has_exited:
            self._standby = None
            self._next_standby_at = self._standby_died_at + _STANDBY_RETRY_SECONDS
            self._standby_died_at = time.monotonic()
            _, details = await standby.bury()
            logger.warning("The standby core died, and will be replaced. %s", details)

    async def start(self) -> CoreInfo:
        """Start the first core on these devices."""
        started = time.monotonic()
        info = await self._boot(is_first=True)
        self.start_seconds = time.monotonic() - started
        return info

    async def reset(self, message: Reset) -> bool:
        """Ask a living core to forget its sequences and rebuild its state. Returns whether it managed to."""
        assert self.core
        self.core.send(message)
        self._watchdog.watch_new_core()
        self.silence_limit = self._watchdog.step_limit
        while reply := await self.core.receive():
            if isinstance(reply, Ready):
                self.silence_limit = None
                return True
        return False

    async def replace(self, on_setback: Callable[[], None]) -> None:
        """Raises EngineUnavailableError if no core will start. `on_setback` hears of each attempt that fails."""
        if self._recipe.in_process:
            await self.bury()
            raise EngineUnavailableError("The core has failed, and one that runs in_process cannot be replaced.")
        for delay in _RETRY_DELAYS:
            await self.bury()
            await asyncio.sleep(delay)
            try:
                await self._boot(is_first=False)
                self._replaced_at = time.monotonic()
                return
            except (StartupError, OSError) as error:
                logger.error("A new core did not start: %s", problem := str(error))
                on_setback()
        raise EngineUnavailableError(f"No core could start in {len(_RETRY_DELAYS)} attempts. The last said: {problem}")

    async def restart(self, recipe: Recipe | None = None) -> CoreInfo:
        """Make one attempt at a new core, in place of one that works."""
        await self.bury()
        return await self._boot(is_first=False, recipe=recipe)

    async def bury(self, *, grace: float = 0.0) -> tuple[Cause, str]:
        core, self.core = self.core, None
        try:
            return await core.bury(grace=grace) if core else (Cause.KILLED, "")
        except asyncio.CancelledError:
            self.core = core
            raise

    async def close(self) -> None:
        await self.bury()
        self.core, self._standby = self._standby, None
        await self.bury()

    def _spawn(self, recipe: Recipe) -> CoreLink:
        return CoreThread() if recipe.in_process else CoreProcess(self.placement, recipe.stores)

    async def _bury_outdated_standby(self, recipe: Recipe, *, is_first: bool) -> None:
        """One that holds other weights, or has prepared for other options."""
        if not self._standby:
            return
        is_alike = self._standby.prepared_for in (None, recipe.start_message(is_first=is_first))
        if not is_alike or self._standbys_stores is not recipe.stores:
            self.core, self._standby = self._standby, None
            await self.bury()

    async def _boot(self, *, is_first: bool, recipe: Recipe | None = None) -> CoreInfo:
        recipe = recipe or self._recipe
        await self.bury_dead_standby()
        await self._bury_outdated_standby(recipe, is_first=is_first)
        start = recipe.start_message(is_first=is_first)
        self.core, self._standby = self._standby or self._spawn(recipe), None
        usual_limit = self.silence_limit = _FIRST_START_SECONDS if is_first else max(60, 3 * self.start_seconds)
        self._watchdog.watch_new_core()
        await self.core.connect()
        self.core.send(start)
        check: CheckingKernel | None = None
        while message := await self.core.receive():
            self._watchdog.saw_progress()
            check = message if isinstance(message, CheckingKernel) else None
            self.silence_limit = _KERNEL_CHECK_SECONDS if check else usual_limit
            if isinstance(message, Refused):
                await self.bury()
                raise StartupError(message.reason)
            if isinstance(message, Ready):
                if objection := recipe.objection_to(message.info):
                    await self.bury()
                    raise StartupError(objection)
                recipe.draft_files = message.draft_files
                self._watchdog.watch_new_core(message.seconds_per_work)
                self.silence_limit, self.adaptable = None, message.adaptable
                return message.info
        cause, details = await self.bury(grace=1.0)
        if check and recipe.give_way(check):
            logger.warning("A check took the core down, so %s is now %s.\n%s", check.option, check.instead, details)
            return await self._boot(is_first=is_first, recipe=recipe)
        if cause is Cause.HANG:
            advice = "If it was only slow, pass a longer step_timeout."
            raise StartupError(
                f"The core made no progress for {self.silence_limit:.0f} s while starting. {advice}\n{details}"
            )
        raise StartupError(f"The core died while starting.\n{details}")
