"""Brings cores up: the first, a standby for quick recovery, and replacements with bounded back-off."""

import asyncio
import logging
import math
import time
from dataclasses import asdict

from jaxserve.config import EngineArgs
from jaxserve.engine.core_process import CoreProcess
from jaxserve.engine.watchdog import Watchdog
from jaxserve.errors import EngineUnavailableError, StartupError
from jaxserve.messages import CheckingKernel, CoreInfo, Ready, Refused, Reset, Start
from jaxserve.model_files import ModelFiles

logger = logging.getLogger(__name__)

_RETRY_DELAYS = (0.0, 0.0, 0.5, 1.0, 2.0, 4.0)
_KERNEL_CHECK_SECONDS = 300


class Launcher:
    def __init__(self, args: EngineArgs, watchdog: Watchdog, trace_file: str | None) -> None:
        self.core: CoreProcess | None = None
        self.silence_limit: float | None = None
        """While a core is coming up, the seconds for which it may show no progress."""
        self.start_seconds = 0.0
        self.adaptable: dict[str, tuple[int, int]] = {}
        self._args, self._options, self._watchdog = args, asdict(args), watchdog
        self._standby: CoreProcess | None = None
        self._trace_file = trace_file

    def prepare_standby(self) -> None:
        try:
            self._standby = self._standby or CoreProcess()
        except OSError as error:
            logger.warning("No standby core could be started: %s", error)

    async def start(self, files: ModelFiles) -> CoreInfo:
        """Start the first core. Every later one is pinned to the choices that it made."""
        self._files, started = files, time.monotonic()
        info = await self._boot(is_first=True)
        self.start_seconds = time.monotonic() - started
        self._options |= {
            "num_gpu_blocks_override": info.num_pages,
            "kv_cache_memory_bytes": None,
            "max_model_len": info.max_model_len,
            "max_num_seqs": info.max_num_seqs,
            "attention_backend": info.attention_backend,
            "matmul_backend": info.matmul_backend,
        }
        return info

    async def reset(self) -> bool:
        """Ask a core that caught its own exception to rebuild its state. Returns whether it managed to."""
        assert self.core
        self.core.send(Reset())
        self._watchdog.watch_new_core()
        self.silence_limit = self._watchdog.step_limit
        while message := await self.core.receive():
            if isinstance(message, Ready):
                self.silence_limit = None
                return True
        return False

    async def replace(self) -> None:
        """Raises EngineUnavailableError if no core will start."""
        for delay in _RETRY_DELAYS:
            await self.bury()
            await asyncio.sleep(delay)
            try:
                await self._boot(is_first=False)
                return
            except (StartupError, OSError) as error:
                logger.error("A new core did not start: %s", problem := str(error))
        raise EngineUnavailableError(f"No core could start in {len(_RETRY_DELAYS)} attempts. The last said: {problem}")

    async def bury(self, *, grace: float = 0.0) -> tuple[str, str]:
        core, self.core = self.core, None
        try:
            return await core.bury(grace=grace) if core else ("", "")
        except asyncio.CancelledError:
            self.core = core
            raise

    async def close(self) -> None:
        await self.bury()
        self.core, self._standby = self._standby, None
        await self.bury()

    async def _boot(self, *, is_first: bool) -> CoreInfo:
        self.core, self._standby = self._standby or CoreProcess(), None
        # A first start downloads and compiles, which take as long as they take.
        usual_limit = self.silence_limit = math.inf if is_first else max(60, 3 * self.start_seconds)
        self._watchdog.watch_new_core()
        await self.core.connect()
        self.core.send(Start(args=self._options, files=self._files, is_first=is_first, trace_file=self._trace_file))
        in_check: str | None = None
        while message := await self.core.receive():
            self._watchdog.saw_progress()
            in_check = message.option if isinstance(message, CheckingKernel) else None
            self.silence_limit = _KERNEL_CHECK_SECONDS if in_check else usual_limit
            if isinstance(message, Refused):
                await self.bury()
                raise StartupError(message.reason)
            if isinstance(message, Ready):
                self._watchdog.watch_new_core(message.seconds_per_work)
                self.silence_limit, self.adaptable = None, message.adaptable
                return message.info
        _, details = await self.bury(grace=1.0)
        if in_check and self._options[in_check] == "auto":
            logger.warning("A Pallas kernel took the core down, so %s is now xla.\n%s", in_check, details)
            self._options[in_check] = "xla"
            return await self._boot(is_first=is_first)
        raise StartupError(f"The core died while starting.\n{details}")
