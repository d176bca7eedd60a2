"""Measure an engine in this process or any OpenAI-compatible server, or compare two servers' replies."""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxserve.cli import bench_compare, bench_serve
from jaxserve.cli import bench_values as values
from jaxserve.cli.flags import add_flags, engine_args, given_options, positive
from jaxserve.config import EngineArgs
from jaxserve.config.vllm import as_flag
from jaxserve.errors import StartupError

if TYPE_CHECKING:
    from jaxserve.bench.embedding import EmbeddingReport
    from jaxserve.bench.load import Target
    from jaxserve.bench.report import Report
    from jaxserve.bench.workloads import Job

USAGE = "jaxserve bench {throughput,latency,serve,compare,embed} [options]"
_UNREPORTED = "run", "api_key", "header", "random_mm_bucket_config", "goodput", "output_json"
_LENGTH = 128


def configure(parser: argparse.ArgumentParser) -> None:
    modes = parser.add_subparsers(required=True, dest="mode", prog="jaxserve bench")

    def add_mode(mode: str, arguments: str, about: str) -> argparse.ArgumentParser:
        return modes.add_parser(mode, help=about, description=about, usage=f"jaxserve bench {mode} {arguments}")

    throughput = add_mode("throughput", "MODEL [options]", "Give an engine all the requests at once.")
    add = throughput.add_argument
    add("--num-prompts", type=positive, metavar="N", help="Requests. Default: 32, or all of a dataset.")
    add("--max-concurrency", type=positive, metavar="N", help="The most in flight at once. Default: all.")
    add("--request-rate", type=values.rate, metavar="X", help="Poisson arrivals a second. Default: all at once.")

    latency = add_mode("latency", "MODEL [options]", "Give an engine one small batch after another.")
    add = latency.add_argument
    add("--batch-size", type=positive, default=1, metavar="N", help="Requests in a batch. Default: 1.")
    add("--num-iters", type=positive, default=5, metavar="N", help="Batches. Default: 5.")
    for command in throughput, latency:
        _add_workload_and_report_flags(command)
        add_flags(command, EngineArgs)

    serve = add_mode("serve", "[options]", "Drive a running server. It takes the command lines of vllm bench serve.")
    _add_workload_and_report_flags(serve)
    bench_serve.configure(serve)
    about = "Send the same prompts to two servers, and show where their tokens and logprobs part."
    bench_compare.configure(add_mode("compare", "URL URL [options]", about))
    _configure_embed(modes)


def _configure_embed(modes: Any) -> None:
    about = "Embed passages of mixed length, with an engine or a running server."
    command = modes.add_parser("embed", help=about, description=about, usage="jaxserve bench embed MODEL [options]")
    add = command.add_argument
    add("--num-prompts", type=positive, metavar="N", help="Passages. Default: 2,000, or all of a dataset.")
    add("--dataset-path", metavar="FILE", help='JSONL with a "prompt" on each line.')
    add("--batch-size", type=positive, metavar="N", help="Passages in a call. Default: all, or 32 for a server.")
    add("--base-url", metavar="URL", help="Drive this server. MODEL is then the name to ask for, and may be left out.")
    add("--max-concurrency", type=positive, metavar="N", help="The most calls to the server at once. Default: 4.")
    add("--api-key", metavar="KEY", help=f"The server's key. {values.KEY_DEFAULT}")
    add("--output-json", metavar="FILE", help="Also write the report here.")
    add_flags(command, EngineArgs)


def _add_workload_and_report_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("Workload").add_argument
    add("--input-len", type=positive, metavar="N", help=f"Random tokens in a prompt. Default: {_LENGTH}.")
    add("--output-len", type=positive, metavar="N", help=f"Tokens to generate. Default: a dataset's, or {_LENGTH}.")
    add("--range-ratio", type=values.ratio, metavar="X", help="Vary both lengths by up to this share either way.")
    add("--prefix-len", type=values.natural, metavar="N", help="Start every prompt with the same N more tokens.")
    add("--dataset-path", metavar="FILE", help='ShareGPT conversations, or JSONL with "prompt" and "output_tokens".')
    add = command.add_argument_group("Report").add_argument
    goodput = "The limits of ttft, tpot and e2el for a good request, in ms. Default: ttft:2000 tpot:200."
    add("--goodput", type=values.limit, nargs="+", metavar="NAME:MS", help=goodput)
    add("--output-json", metavar="FILE", help="Also write the report here.")
    add("--skip-peaks", action="store_true", help="Do not measure the device's peak bandwidth and FLOP/s.")


def run(parsed: argparse.Namespace) -> int:
    import msgspec
    from rich.console import Console

    from jaxserve.bench.client import Address
    from jaxserve.bench.serve.saving import check_writable

    output = Path(parsed.output_json) if parsed.output_json else None
    if output:
        check_writable(output, "--output-json")
    if parsed.dataset_path and not getattr(parsed, "dataset_name", None):
        for name in "input_len", "range_ratio", "prefix_len":
            if getattr(parsed, name, None) is not None:
                raise StartupError(f"{as_flag(name)} shapes random prompts. Leave it or --dataset-path out.")
    modes: dict[str, Any] = {"serve": bench_serve.run, "compare": bench_compare.run, "embed": _embed}
    report = modes.get(parsed.mode, _in_process)(parsed)
    if parsed.mode != "serve":  # That prints its figures as vLLM does.
        Console().print(report.table())
    report.settings = {name: value for name, value in vars(parsed).items() if _is_reported(name, value)}
    if getattr(parsed, "base_url", None):
        report.settings["base_url"] = str(Address(parsed.base_url))  # Without any password.
    if output:
        output.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    return 1 if getattr(report, "failed", 0) else 0


def _is_reported(name: str, value: Any) -> bool:
    return name not in _UNREPORTED and value not in (None, math.inf)


def _embed(parsed: argparse.Namespace) -> "EmbeddingReport":
    if parsed.base_url and given_options(parsed, EngineArgs).keys() - {"model"}:
        raise StartupError("--base-url drives a server that is running. Leave the engine's options out.")
    if not parsed.base_url and (parsed.max_concurrency or parsed.api_key):
        raise StartupError("--max-concurrency and --api-key need --base-url.")
    args = None if parsed.base_url else engine_args(parsed)
    dataset = _read_dataset(parsed)
    import asyncio
    from dataclasses import asdict

    from jaxserve.bench.embedding import NUM_PASSAGES, EmbeddingReport, embed_over_http, embed_with, mixed_passages
    from jaxserve.bench.load import server_target
    from jaxserve.engine.llm import LLM

    passages = [job.prompt for job in dataset] if dataset else mixed_passages(parsed.num_prompts or NUM_PASSAGES)

    async def over_http() -> tuple[str, int, float]:
        key = values.key_or_default(parsed.api_key)
        embed = partial(
            embed_over_http, batch_size=parsed.batch_size or 32, concurrency=parsed.max_concurrency or 4, api_key=key
        )
        async with server_target(parsed.base_url, model=getattr(parsed, "model", None), api_key=key) as target:
            await embed(parsed.base_url, target.model, ["Hello"])
            started = time.monotonic()
            _, tokens = await embed(parsed.base_url, target.model, passages)
            return target.model, tokens, time.monotonic() - started

    if args:
        with LLM(**asdict(args)) as llm:
            embed_with(llm, [[1]])
            started = time.monotonic()
            tokens = embed_with(llm, passages, batch_size=parsed.batch_size)
            model, seconds = args.model, time.monotonic() - started
    else:
        model, tokens, seconds = asyncio.run(over_http())
    return EmbeddingReport(model=model, passages=len(passages), tokens=tokens, seconds=seconds)


def _in_process(parsed: argparse.Namespace) -> "Report":
    args = engine_args(parsed)
    dataset = _read_dataset(parsed)
    import asyncio

    from jaxserve.bench.load import engine_target
    from jaxserve.engine.async_engine import AsyncLLMEngine

    engine = AsyncLLMEngine(args)
    try:
        return asyncio.run(_benchmark(engine_target(engine), parsed, dataset))
    finally:
        engine.shutdown()


def _wanted(parsed: argparse.Namespace) -> int | None:
    return parsed.batch_size * parsed.num_iters if parsed.mode == "latency" else parsed.num_prompts


def _read_dataset(parsed: argparse.Namespace) -> "list[Job] | None":
    from jaxserve.bench.workloads import first_jobs

    if not parsed.dataset_path:
        return None
    jobs = first_jobs(parsed.dataset_path, _wanted(parsed), getattr(parsed, "output_len", None))
    if any(job.has_messages for job in jobs):
        raise StartupError(f'{parsed.dataset_path} has "messages", which only bench serve and bench compare send.')
    return jobs


async def _benchmark(target: "Target", parsed: argparse.Namespace, dataset: "list[Job] | None") -> "Report":
    from jaxserve.bench.measure import core_info, measure, peaks_of
    from jaxserve.bench.report import Goal
    from jaxserve.bench.workloads import random_jobs

    jobs = dataset or random_jobs(
        _wanted(parsed) or 32,
        parsed.input_len or _LENGTH,
        parsed.output_len or _LENGTH,
        range_ratio=parsed.range_ratio or 0,
        prefix_len=parsed.prefix_len or 0,
        vocab_size=int((await core_info(target)).get("vocab_size", 0)),
        seed=getattr(parsed, "seed", None),
    )
    print(f"Sending {len(jobs):,} requests.", file=sys.stderr)
    goal = Goal.of(dict(parsed.goodput or ()))
    if parsed.mode == "latency":
        batches = (jobs[first : first + parsed.batch_size] for first in range(0, len(jobs), parsed.batch_size))
        report = await measure(target, *batches, goal=goal)
    else:
        rate = None if parsed.request_rate == math.inf else parsed.request_rate
        report = await measure(target, jobs, concurrency=parsed.max_concurrency, rate=rate, goal=goal)
    report.peaks = None if parsed.skip_peaks else await peaks_of(target)
    return report
