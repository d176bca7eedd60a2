"""The engine as its callers see it: one thread of its own, behind methods that any thread may call."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxserve.config import EngineArgs
from jaxserve.engine import weights
from jaxserve.engine.admission.adapters import AdapterChecker
from jaxserve.engine.admission.admission import Admission
from jaxserve.engine.recovery.blame import blamed_before
from jaxserve.engine.recovery.supervisor import Supervisor
from jaxserve.engine.replicas.replicas import Replicas
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, StartupError, brief
from jaxserve.files.input_settings import read_input_settings
from jaxserve.files.model_files import ModelFiles
from jaxserve.files.pooler import read_pooler
from jaxserve.protocol.messages import CoreInfo
from jaxserve.text.chat import ChatTemplate, read_template
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Front:
    def __init__(self, args: EngineArgs, *, in_process: bool = False) -> None:
        """Returns once every replica is ready to serve."""
        self.args = args = replace(args)
        if in_process and (args.data_parallel_size > 1 or args.nnodes > 1):
            raise StartupError("in_process runs one core in this process. Leave data_parallel_size and nnodes out.")
        self.replicas = Replicas(args, self._release_id, in_process=in_process)
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._open: dict[str, Request] = {}
        self._closed: EngineUnavailableError | None = None
        self._closers: list[Callable[[], None]] = []
        self._loop = asyncio.new_event_loop()
        self._files: Future[ModelFiles] = Future()
        self._info: Future[CoreInfo] = Future()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run_thread, name="jaxserve-engine", daemon=True)
        self._thread.start()
        try:
            if args.chat_template is not None:
                args.chat_template = read_template(args.chat_template)
            files = ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
            config = files.read_config(args.hf_overrides)
            pooler = read_pooler(files, config, **args.pooling_options)
            if pooler:
                read_input_settings(files, config)  # Faulty ones raise now, and not once the core is up.
            self._files.set_result(files)
            tokenizer = self._load_tokenizer(files)  # While the core loads the weights.
            if tokenizer and (source := args.chat_template or tokenizer.chat_template):
                ChatTemplate(source, tokenizer.special_tokens)  # A faulty one raises now, and not once the core is up.
            spellings = tokenizer.spellings() if tokenizer and not pooler else []
            self.info = self._info.result()
            self.check_adapter = AdapterChecker(args, self.supervisor.launcher.adaptable)
            self.admission = Admission(args, files, self.info, tokenizer, spellings)
            if pictures := self.admission.pictures:
                self._closers.append(pictures.close)
            if grammars := self.admission.grammars:
                self._closers.append(grammars.close)
                for supervisor in self.replicas.supervisors:
                    supervisor.vocabulary = grammars.vocabulary
        except BaseException:
            self.close()
            raise

    @property
    def supervisor(self) -> Supervisor:
        """The first replica's."""
        return self.replicas.supervisors[0]

    @property
    def is_healthy(self) -> bool:
        return self._closed is None and self.replicas.is_healthy

    @property
    def max_num_seqs(self) -> int:
        """In all replicas together. `info` describes one."""
        return self.info.max_num_seqs * self.args.data_parallel_size

    @property
    def load(self) -> tuple[int, int]:
        """The sequences that are running, and those that wait, whether in a core or for one."""
        running, waiting = zip(*(supervisor.load for supervisor in self.replicas.supervisors), strict=True)
        return sum(running), sum(waiting)

    @property
    def pool_usage(self) -> float:
        return self.replicas.stats.pages_in_use / (self._info.result().num_pages * self.args.data_parallel_size)

    def submit(self, requests: list[Request], mailbox: Mailbox[Request]) -> None:
        """Start all of these requests, or raise and start none. `mailbox` hears whenever one has news."""
        if any(map(self.replicas.refuses, requests)):
            raise blamed_before()
        with self._lock:
            self._check_open()
            if self.supervisor.is_asleep:
                raise EngineUnavailableError("The engine is asleep. Call wake_up first.")
            for request in requests:
                if request.id in self._open:
                    raise InvalidRequestError(f"request_id {brief(request.id)} is already running.", "request_id")
            for request in requests:
                request.mailbox, self._open[request.id] = mailbox, request
                self._loop.call_soon_threadsafe(self.replicas.add, request)

    def run(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a job on the engine's thread, and wait for it."""
        with self._lock:
            self._check_open()
            outcome = asyncio.run_coroutine_threadsafe(job(), self._loop)
        while not wait([outcome], timeout=1).done:
            if not self._thread.is_alive():
                self._check_open()
        outcome.result()

    def reload(self, folder: str) -> None:
        """Serve the weights in this folder once the running requests have ended, and after any crash too."""
        try:
            if not Path(folder).expanduser().is_dir():
                raise StartupError(f"{brief(folder)} is not a folder on the server.")
            files = ModelFiles.find(folder)
            self.admission.pooling.check_replacement(files, files.read_config(self.args.hf_overrides))
        except (StartupError, OSError, RuntimeError) as error:
            raise InvalidRequestError(str(error), "path") from error
        self.run(lambda: weights.reload(self.replicas, files, self.info))

    def forget_prefixes(self) -> None:
        """Empty every prefix cache, and the page store. Running requests are computed again."""
        self.run(lambda: weights.forget_prefixes(self.replicas))

    def find(self, request_id: str) -> Request | None:
        return self._open.get(request_id)

    def abort(self, request: Request) -> None:
        """Valid in any state, any number of times. The request's id is free again at once."""
        with self._lock:
            if not self._closed and not request.is_finished:
                self._release_id(request)
                self._loop.call_soon_threadsafe(self.replicas.abort, request)

    def close(self) -> None:
        """Fail whatever is still running, and end the cores."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = EngineUnavailableError("The engine was shut down.")
                self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_open(self) -> None:
        if self._closed or os.getpid() != self._pid:
            raise EngineUnavailableError(str(self._closed or "An engine cannot be used from a forked process."))

    def _load_tokenizer(self, files: ModelFiles) -> Tokenizer | None:
        if self.args.skip_tokenizer_init:
            return None
        if self.args.tokenizer:
            files = ModelFiles.find(
                self.args.tokenizer, download_dir=self.args.download_dir, required="tokenizer_config.json"
            )
        try:
            return Tokenizer(files)
        except Exception:
            self._info.result()  # If the model itself is refused, that is the better thing to hear.
            raise

    def _release_id(self, request: Request) -> None:
        with self._lock:
            if self._open.get(request.id) is request:
                del self._open[request.id]

    def _run_thread(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._run())

    async def _run(self) -> None:
        watches = (supervisor.watch() for supervisor in self.replicas.supervisors)
        jobs = self._supervise(), *watches, self._log_stats(), self._stop.wait()
        tasks = [asyncio.create_task(job) for job in jobs]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        error = next(filter(None, (task.exception() for task in done)), None)
        with self._lock:
            self._closed = self._closed or EngineUnavailableError(f"The engine stopped: {error!r}")
        if not self._info.done():
            self._info.set_exception(error or self._closed)
        elif error:
            logger.error("The engine stopped.", exc_info=error)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)  # Requests submitted before the close are now in a journal.
        await self.replicas.close(self._closed)
        for close in self._closers:
            close()
        await asyncio.sleep(0)

    async def _supervise(self) -> None:
        for supervisor in self.replicas.supervisors:
            supervisor.launcher.prepare_standby()  # Its imports overlap with finding the model.
        info = await self.replicas.start(await asyncio.shield(asyncio.wrap_future(self._files)))
        self._info.set_result(info)
        await self.replicas.run(info)

    async def _log_stats(self) -> None:
        stats, before = self.replicas.stats, (0, 0)
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            now, live = (stats.prompt_tokens, stats.generation_tokens), sum(self.load)
            if not self.args.disable_log_stats and (live or now != before):
                logger.info(
                    "prompt %.0f tokens/s, output %.0f tokens/s, running %d, waiting %d, pool %.0f%% full, "
                    "prefix hits %.0f%%, restarts %d%s",
                    *((new - old) / _LOG_SECONDS for new, old in zip(now, before, strict=True)),
                    *self.load,
                    100 * self.pool_usage,
                    100 * stats.prefix_cache_hits / max(stats.prefix_cache_queries, 1),
                    stats.restarts.total(),
                    f", sequences by replica {self.replicas}" if self.args.data_parallel_size > 1 else "",
                )
            before = now
