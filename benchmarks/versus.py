"""Times jaxserve over HTTP against peers, on three workloads, in alternating rounds, and prints the medians.

python benchmarks/versus.py --peer "transformers=python benchmarks/transformers_speed.py" --peer "NAME=COMMAND"

A peer is a command whose last line of output is {"single": ..., "batch": ..., "prefill": ...}, in tokens a second.
Any other flags go to `jaxserve serve`.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
from statistics import median

from jaxserve.bench.load import server_target
from jaxserve.bench.measure import measure
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.workloads import random_jobs

# Requests, how many at once, and tokens in and out.
WORKLOADS = {"single": (2, 1, 32, 128), "batch": (32, 16, 128, 128), "prefill": (4, 1, 1024, 1)}


async def time_server(url: str) -> dict[str, float]:
    rates = {}
    async with server_target(url) as target:
        await measure(target, random_jobs(4, 32, 8))
        for name, (count, concurrency, input_len, output_len) in WORKLOADS.items():
            report = await measure(target, random_jobs(count, input_len, output_len), concurrency=concurrency)
            if report.failed or report.cached_tokens or report.output_tokens != count * output_len:
                raise SystemExit(f"The {name} workload did not run as specified: {report}")
            rates[name] = report.prompt_tokens_per_second if name == "prefill" else report.output_tokens_per_second
    return rates


def time_peer(command: str) -> dict[str, float]:
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    parsed, flags = parser.parse_known_args()
    peers = dict(peer.split("=", 1) for peer in parsed.peer)
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ("jaxserve", *peers)}
    with ServerProcess(
        parsed.model, ["--no-standby-core", *flags]
    ) as server:  # Its imports would run beside the first round.
        for _ in range(parsed.rounds):
            for name, results in rounds.items():
                results.append(time_peer(peers[name]) if name in peers else asyncio.run(time_server(server.url)))
                print(name, {workload: round(rate, 1) for workload, rate in results[-1].items()}, flush=True)
    medians = {name: {w: round(median(r[w] for r in runs), 1) for w in WORKLOADS} for name, runs in rounds.items()}
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
