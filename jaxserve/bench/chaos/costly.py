"""Floods a server with costly calls under one API key, and measures what a client with another key notices."""

import asyncio
import contextlib
import itertools
import re
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
import psutil
from rich.table import Table

from jaxserve.api.intake.upload import GRACE_SECONDS
from jaxserve.bench.chaos.costly_calls import CostlyCall, CostlyCalls
from jaxserve.bench.client import open_session, stream_completion
from jaxserve.bench.server_process import Metrics, ServerProcess

MIB = 1 << 20
INNOCENT_KEY, COSTLY_KEY = "innocent", "costly"
DRAIN_SECONDS = 5
SERVER_FLAGS = (
    *("--api-key", INNOCENT_KEY, COSTLY_KEY),
    *("--request-memory=0.25", f"--shutdown-timeout={DRAIN_SECONDS}", "--no-standby-core"),
)
MEMORY_CAP = 1024 * MIB
_LEAST_SPEED = 0.5
_LONGEST_GAP = 1.0
_LONGEST_HEALTH = 0.25
_MOST_GROWTH = 32 * MIB
_LONGEST_EXIT = DRAIN_SECONDS + 10
_QUIET_SECONDS = 8
_SEND_BYTES = 256 * 1024


@dataclass
class Watch:
    """What the innocent client saw, and what the front held, over a period."""

    tokens: int = 0
    streaming_seconds: float = 0.0
    longest_gap: float = 0.0
    longest_health: float = 0.0
    longest_small_call: float = 0.0
    peak_memory: int = 0
    errors: list[str] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return self.tokens / (self.streaming_seconds or 1)


@dataclass(kw_only=True)
class CostlyResult:
    alone: Watch
    flooded: Watch
    statuses: Counter[str]
    memory_before: int
    memory_after: int
    left_paid: float
    num_sequences: float
    """The costly calls', as far as they reached the engine."""
    restarts: float
    exit_seconds: float = 0.0
    exit_status: int | None = None

    @property
    def faults(self) -> list[str]:
        """The problems that do not depend on the machine's speed."""
        problems = [f"An innocent call failed: {error}" for error in (self.alone.errors + self.flooded.errors)[:5]]
        for failed, problem in (
            (self.statuses["503"] or self.statuses["500"], "A costly call got a 5xx that was not for its grammar."),
            (self.left_paid, f"{self.left_paid:,.0f} bytes of the budget were never given back."),
            (self.restarts, "The core restarted."),
            (self.exit_status != 0, f"After SIGTERM, the exit status was {self.exit_status}."),
        ):
            problems += [problem] if failed else []
        return problems

    @property
    def problems(self) -> list[str]:
        problems = self.faults
        for failed, problem in (
            (self.flooded.speed < _LEAST_SPEED * self.alone.speed, "The innocent stream lost over half of its speed."),
            (self.flooded.longest_gap > _LONGEST_GAP, f"The innocent stream paused for over {_LONGEST_GAP:.0f} s."),
            (self.flooded.longest_health > _LONGEST_HEALTH, f"/health took over {1000 * _LONGEST_HEALTH:.0f} ms."),
            (self.flooded.peak_memory > MEMORY_CAP, "The front and its readers passed 1 GiB."),
            (self.memory_after > self.memory_before + _MOST_GROWTH, "Memory did not return to where it began."),
        ):
            problems += [problem] if failed else []
        return problems

    def tables(self) -> list[Table]:
        seen = Table("", "Alone", "Beside costly calls")
        rows: dict[str, Callable[[Watch], str]] = {
            "A stream's tokens a second": lambda watch: f"{watch.speed:,.1f}",
            "Its longest gap, s": lambda watch: f"{watch.longest_gap:.2f}",
            "The slowest small call, s": lambda watch: f"{watch.longest_small_call:.2f}",
            "The slowest /health, s": lambda watch: f"{watch.longest_health:.3f}",
            "The front and its readers at most, MiB": lambda watch: f"{watch.peak_memory / MIB:,.0f}",
        }
        for name, show in rows.items():
            seen.add_row(name, show(self.alone), show(self.flooded))
        seen.add_row("The same at rest, before and after", *(f"{m / MIB:,.0f}" for m in self._at_rest))
        seen.add_row("SIGTERM to exit, s", "", f"{self.exit_seconds:.1f}")
        outcomes = Table("Costly calls", "Count")
        for status, count in sorted(self.statuses.items()):
            outcomes.add_row(status, f"{count:,}")
        outcomes.add_row("Their sequences that reached the engine", f"{self.num_sequences:,.0f}")
        return [seen, outcomes]

    @property
    def _at_rest(self) -> tuple[int, int]:
        return self.memory_before, self.memory_after


async def run_costly(
    server: ServerProcess, *, calls: int, clients: int, seed: int, on_call: Callable[[], None]
) -> CostlyResult:
    """The server must have been started with SERVER_FLAGS. It has exited when this returns."""
    front = psutil.Process(server.process.pid)
    if hasattr(front, "rlimit"):
        front.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    async with open_session(INNOCENT_KEY) as session:
        innocent = _Innocent(server, session)
        generator = await innocent.generator(seed)
        statuses: Counter[str] = Counter()

        async def flood(turns: Iterator[int], counted: bool) -> None:
            async def client() -> None:
                for _ in turns:
                    status = await _send(server.url, generator.next())
                    if counted:
                        statuses[status] += 1
                        on_call()

            await asyncio.gather(*(client() for _ in range(clients)))

        await innocent.watch(asyncio.sleep(_QUIET_SECONDS / 4))  # Warms every path that it uses.
        alone = await innocent.watch(asyncio.sleep(_QUIET_SECONDS))
        memory_before = await innocent.memory_at_rest()
        flooded = await innocent.watch(flood(iter(range(calls)), counted=True))
        await innocent.watch(asyncio.sleep(_QUIET_SECONDS / 4))  # The flood's last sequences end.
        await innocent.watch(asyncio.sleep(_QUIET_SECONDS), continuing=alone)  # A machine's speed drifts.
        memory_after = await innocent.memory_at_rest()
        metrics = await innocent.metrics_at_rest()
        result = CostlyResult(
            alone=alone,
            flooded=flooded,
            statuses=statuses,
            memory_before=memory_before,
            memory_after=memory_after,
            left_paid=metrics["jaxserve:request_memory_bytes"],
            num_sequences=metrics["vllm:request_success_total"] - innocent.num_calls,
            restarts=metrics["jaxserve:core_restarts_total"],
        )
    last_flood = asyncio.create_task(flood(itertools.count(), counted=False))
    await asyncio.sleep(_QUIET_SECONDS / 4)
    signalled_at = time.monotonic()
    server.process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        await asyncio.to_thread(server.process.wait, _LONGEST_EXIT)
    result.exit_seconds, result.exit_status = time.monotonic() - signalled_at, server.process.poll()
    last_flood.cancel()
    return result


class _Innocent:
    def __init__(self, server: ServerProcess, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session
        self._info = server.metrics().labels("jaxserve:core_info")
        self.num_calls = 0
        self._core_pids = server.core_pids

    async def generator(self, seed: int) -> CostlyCalls:
        body = {"prompt": "-" * 64, "add_special_tokens": False}
        async with self._session.post(f"{self._server.url}/tokenize", json=body, raise_for_status=True) as response:
            dash = (await response.json())["tokens"][0]
        sizes = {name: int(self._info[name]) for name in ("vocab_size", "max_model_len")}
        return CostlyCalls(seed=seed, dash=dash, **sizes)

    async def memory_at_rest(self) -> int:
        await asyncio.sleep(_QUIET_SECONDS / 2)  # Idle readers end.
        return self._front_memory()

    async def metrics_at_rest(self) -> Metrics:
        """A client that left with bytes unread is noticed only once those have been."""
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        while (metrics := self._server.metrics())["jaxserve:request_memory_bytes"] and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return metrics

    def _front_memory(self) -> int:
        """With the readers. Pages that several share count once, where the system can tell."""
        front, total = psutil.Process(self._server.process.pid), 0
        for process in front, *front.children(recursive=True):
            if process.pid not in self._core_pids:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_full_info()
                    total += getattr(memory, "pss", memory.uss)
        return total

    async def watch(self, period: Awaitable[None], *, continuing: Watch | None = None) -> Watch:
        watch, is_over = continuing or Watch(), asyncio.Event()

        async def repeat(probe: Callable[[Watch], Awaitable[None]], pause: float) -> None:
            while not is_over.is_set():
                try:
                    await probe(watch)
                except (aiohttp.ClientError, TimeoutError) as error:
                    watch.errors.append(repr(error))
                await asyncio.sleep(pause)

        probes = (self._stream, 0), (self._health, 0.05), (self._small_call, 1), (self._memory, 0.2)
        tasks = [asyncio.create_task(repeat(*probe)) for probe in probes]
        await period
        is_over.set()
        await asyncio.gather(*tasks)
        return watch

    async def _stream(self, watch: Watch) -> None:
        body = {"prompt": "Once", "max_tokens": 128, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        self.num_calls += 1
        stream = await stream_completion(self._session, self._server.url, body)
        if stream.error:
            watch.errors.append(stream.error)
            await asyncio.sleep(0.1)
            return
        times = stream.chunk_times
        watch.tokens += stream.output_tokens - 1
        watch.streaming_seconds += times[-1] - times[0]
        watch.longest_gap = max([watch.longest_gap, *(after - before for before, after in itertools.pairwise(times))])

    async def _health(self, watch: Watch) -> None:
        started_at = time.monotonic()
        async with self._session.get(f"{self._server.url}/health", raise_for_status=True) as response:
            await response.read()
        watch.longest_health = max(watch.longest_health, time.monotonic() - started_at)

    async def _small_call(self, watch: Watch) -> None:
        """5 KB that asks for JSON."""
        body = {"prompt": "Hi", "max_tokens": 1, "user": "u" * 5000, "response_format": {"type": "json_object"}}
        self.num_calls += 1
        stream = await stream_completion(self._session, self._server.url, body)
        watch.errors += [stream.error] if stream.error else []
        watch.longest_small_call = max(watch.longest_small_call, stream.ended_at - stream.started_at)

    async def _memory(self, watch: Watch) -> None:
        watch.peak_memory = max(watch.peak_memory, await asyncio.to_thread(self._front_memory))


async def _send(url: str, call: CostlyCall) -> str:
    """Returns the status, or what the client did before there was one."""
    address, size = urlsplit(url), sum(map(len, call.parts))
    head = f"POST {call.path} HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {COSTLY_KEY}\r\n"
    outcome = "left first"
    try:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
    except OSError:
        await asyncio.sleep(call.patience)
        return "no connection"
    try:
        async with asyncio.timeout(call.patience):
            writer.write(f"{head}Content-Length: {size}\r\n\r\n".encode())
            upload = asyncio.create_task(_upload(writer, call))
            try:
                headers = await reader.readuntil(b"\r\n\r\n")
                outcome = headers[9:12].decode()
                if call.manner == "never reads" and outcome == "200":
                    await asyncio.Future()
                ending = await _read_to_the_end(reader, headers)
                if outcome == "500" and b"its grammar" in ending:
                    outcome = "500, for its grammar"
            finally:
                upload.cancel()
    except TimeoutError:
        pass
    except (ConnectionError, EOFError):
        outcome = "reset" if outcome == "left first" else outcome
    finally:
        writer.transport.abort()
    return outcome


async def _read_to_the_end(reader: asyncio.StreamReader, headers: bytes) -> bytes:
    """Returns the last of the body. It is never parsed, which would take the server's processors."""
    length = re.search(rb"content-length: (\d+)", headers)
    if length:
        return await reader.readexactly(int(length[1]))
    ending = b""
    while not ending.endswith(b"\r\n0\r\n\r\n") and (data := await reader.read(_SEND_BYTES)):
        ending = (ending + data[-16:])[-16:]
    return ending


async def _upload(writer: asyncio.StreamWriter, call: CostlyCall) -> None:
    with contextlib.suppress(ConnectionError):
        for part in call.parts[:-1] if call.manner == "never finishes sending" else call.parts:
            for start in range(0, len(part), _SEND_BYTES):
                if writer.is_closing():
                    return
                writer.write(memoryview(part)[start : start + _SEND_BYTES])
                await writer.drain()
                if len(part) > _SEND_BYTES:
                    await asyncio.sleep(0)
