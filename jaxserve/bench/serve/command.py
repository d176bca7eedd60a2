"""One run of `jaxserve bench serve`, from its flags to its result."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from jaxserve.bench.client import Address, allow_many_connections, wait_until_ready
from jaxserve.bench.load import FULL_AND_GREEDY, Target, connect, run_jobs
from jaxserve.bench.measure import core_info, greet, peaks_of, timed_run
from jaxserve.bench.report import Goal, Report
from jaxserve.bench.routes import BACKENDS, Json, Route
from jaxserve.bench.serve import results
from jaxserve.bench.serve.datasets import FULL_LENGTH, dataset_name, make_jobs
from jaxserve.bench.serve.given import Given
from jaxserve.bench.serve.pace import Pace
from jaxserve.bench.serve.saving import ResultFile, traffic
from jaxserve.bench.serve.setting import Setting
from jaxserve.bench.serve.synthetic import unlike
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job
from jaxserve.config.vllm import as_flag
from jaxserve.errors import StartupError
from jaxserve.telemetry.progress import has_terminal, progress_bar

_SAMPLING = "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"


async def bench_serve(given: Given, address: Address) -> Report:
    backend, route = _route(given)
    fields = _fields(given, route)
    allow_many_connections()
    if seconds := given.get("ready_check_timeout_sec"):
        await wait_until_ready(address, seconds)
    checkpoint = given.get("model")
    model, id_prefix = given.get("served_model_name", default=checkpoint), given.get("request_id_prefix")
    async with connect(address, model=model, route=route, fields=fields, id_prefix=id_prefix) as target:
        checkpoint = checkpoint or target.root or target.model
        vocab_size = int((await core_info(target)).get("vocab_size", 0))
        jobs = make_jobs(Setting(given=given, route=route, checkpoint=checkpoint, vocab_size=vocab_size))
        count = sum(1 + len(job.later_turns) for job in jobs)
        pace = Pace.of(given, jobs)
        wanted = _wanted(given, route, pace)
        file = ResultFile.of(given, backend=backend, model=checkpoint, pace=pace, count=count)
        warm_ups = [unlike(jobs[0]) for _ in range(given.get("num_warmups", default=0))]
        probe_rate = given.get("probe_request_rate")
        is_quiet = given.get("disable_tqdm") or not has_terminal()
        skips_peaks = given.get("skip_peaks")
        if unread := given.unread():
            print(f"These flags have no effect on this run: {', '.join(map(as_flag, unread))}.", file=sys.stderr)
        print(f"Sending {count:,} requests to {address}{route.path}{_manner(route, fields)}.", file=sys.stderr)

        await greet(target, jobs[0])
        if warm_ups:
            await run_jobs(target, warm_ups, concurrency=pace.concurrency)
        with progress_bar("Requests", count, is_hidden=is_quiet) as advance:
            async with _probing(target, probe_rate) as probes:
                counted = _counting(target, advance)
                run = await timed_run(counted, jobs, concurrency=pace.concurrency, arrivals=pace.arrivals)

        result = traffic(pace) | results.figures(run, wanted, probes)
        if file:
            file.write(result | (results.each_request(run.streams) if file.is_detailed else {}))
            print(f"Saved {file.path}", file=sys.stderr)
        print("\n".join(results.printed(result, wanted)), flush=True)
        report = run.report(Goal.of(wanted.limits))
        report.peaks = None if skips_peaks else await peaks_of(target)
    if report.device_use or report.errors:
        table = Table(show_header=False)
        report.add_device_and_errors(table)
        Console().print(table)
    return report


def _route(given: Given) -> tuple[str, Route]:
    """Either of --backend and --endpoint implies the other."""
    backend, path = given.get("backend"), given.get("endpoint")
    if path is None:
        return backend or "openai", BACKENDS[backend or "openai"]
    path = "/" + path.lstrip("/")
    bare = path.partition("?")[0]
    implied = next((name for name, route in BACKENDS.items() if bare.endswith(route.path.removeprefix("/v1"))), None)
    if not implied:
        endings = ", ".join(dict.fromkeys(route.path.removeprefix("/v1") for route in BACKENDS.values()))
        raise StartupError(f"--endpoint must end in one of {endings}.")
    if backend and BACKENDS[backend] is not BACKENDS[implied]:
        raise StartupError(f"--endpoint {bare} needs --backend {implied}, and not {backend}.")
    return backend or implied, replace(BACKENDS[implied], path=path)


def _fields(given: Given, route: Route) -> Json:
    fields: Json = {}
    if route.generates:
        name = dataset_name(given)
        if not name:
            fields |= FULL_AND_GREEDY
        elif route.takes_ids:
            fields["repetition_penalty"] = 1.0
        if given.get("ignore_eos") or name in FULL_LENGTH:
            fields["ignore_eos"] = True
        fields |= {option: given.get(option) for option in _SAMPLING if option in given}
    if route.takes_ids and "logprobs" in given:
        fields["logprobs"] = given.get("logprobs")
    return fields | given.get("extra_body", default={})


def _manner(route: Route, fields: Json) -> str:
    if not route.generates:
        return ""
    temperature = f"temperature {fields['temperature']}" if "temperature" in fields else "the server's own temperature"
    return f", at {temperature}, {'to their full length' if fields.get('ignore_eos') else 'until the model stops'}"


def _wanted(given: Given, route: Route, pace: Pace) -> results.Wanted:
    usual = ["ttft", "tpot", "itl"] if route.generates else ["e2el"]
    if pace.concurrency and pace.arrivals:  # TTFT starts when a request is sent, which hides the wait before that.
        usual.append("client_queue_time")
    asked = given.get("percentile_metrics", default=usual)
    possible = [kind for kind in results.TIMES if route.generates or kind not in ("ttft", "tpot", "itl")]
    return results.Wanted(
        generates=route.generates,
        times=[kind for kind in possible if kind in asked],
        percentiles=given.get("metric_percentiles", default=[99]),
        limits=dict(given.get("goodput", default=())),
    )


def _counting(target: Target, advance: Callable[[], None]) -> Target:
    async def send(job: Job) -> Stream:
        stream = await target.send(job)
        advance()
        return stream

    return replace(target, send=send)


@asynccontextmanager
async def _probing(target: Target, rate: float | None) -> AsyncIterator[list[Stream]]:
    """Requests of one token beside the load, one at a time, which show how long it keeps a newcomer waiting."""
    probes: list[Stream] = []
    is_over = False

    async def probe(interval: float) -> None:
        while not is_over:
            probes.append(await target.send(Job("Hi", 1)))
            await asyncio.sleep(interval - (probes[-1].ended_at - probes[-1].started_at))

    async with asyncio.TaskGroup() as tasks:
        if rate:
            tasks.create_task(probe(1 / rate))
        yield probes
        is_over = True
