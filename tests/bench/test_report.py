import asyncio
import io

import pytest
from rich.console import Console

from jaxserve.bench.load import Target
from jaxserve.bench.measure import timed_run
from jaxserve.bench.report import DeviceUse, Goal, Report
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job

STREAMS = [
    Stream(started_at=10, chunk_times=[11, 11.1, 11.2], ended_at=11.2, prompt_tokens=6, output_tokens=3),
    Stream(started_at=10, chunk_times=[13, 13.1], ended_at=13.1, prompt_tokens=4, output_tokens=2),
    Stream(started_at=11, chunk_times=[11.5, 14], ended_at=14, prompt_tokens=2, output_tokens=2),
    Stream(started_at=11, chunk_times=[12], ended_at=12, output_tokens=9, error="[bold]gone\x1b[2J"),
]


def test_figures_count_only_the_requests_that_completed():
    report = Report.of("m", STREAMS, Goal(ttft_seconds=2, tpot_seconds=0.2))
    assert (report.completed, report.failed, report.seconds) == (3, 1, 4)
    assert (report.output_tokens_per_second, report.prompt_tokens_per_second) == (7 / 4, 3)
    assert report.goodput == 1 / 4  # The second starts too late, and the third runs too slowly.
    assert (report.ttft_seconds.p50, report.ttft_seconds.max) == (1, 3)
    assert (report.itl_seconds.p50, report.itl_seconds.max) == pytest.approx((0.1, 2.5))


def test_a_servers_error_stays_text_in_the_table():
    Console(file=(printed := io.StringIO()), width=200).print(Report.of("m", STREAMS, Goal()).table())
    assert "[bold]gone [2J" in printed.getvalue()


def test_device_use_counts_only_the_steps_of_the_run():
    def metrics(steps, tokens, idle):
        sizes = (
            'flops_per_token="100",flops_per_row="20",flops_per_pair="2",pool_bytes="64",num_pages="2",page_size="4"'
        )
        return Metrics(
            f'jaxserve:core_info{{device="d",dtype="bfloat16",{sizes}}} 1\n'
            f'jaxserve:steps_total{{bucket="8"}} {steps}\njaxserve:steps_total{{bucket="1"}} 9\n'
            f'jaxserve:computed_tokens_total{{bucket="8"}} {tokens}\njaxserve:device_idle_seconds_total {idle}\n'
        )

    stream = Stream(prompt_tokens=10, output_tokens=2)
    use = DeviceUse.between(metrics(5, 40, 1), metrics(7, 52, 1.5), [stream], seconds=2)
    assert (use.padding_share, use.idle_seconds, list(use.buckets)) == (0.25, 0.5, [8])
    assert use.bytes_per_second == (2 * 120 + 22 * 8) / 2
    assert use.flops_per_second == (12 * 100 + 2 * 20 + (22 + 50) * 2) / 2


def test_concurrency_is_held_and_a_request_that_waits_for_its_turn_is_timed_from_when_it_was_due():
    in_flight = []

    async def send(job):
        in_flight.append(in_flight[-1] + 1 if in_flight else 1)
        stream = Stream()
        await asyncio.sleep(0.02)
        in_flight.append(in_flight[-1] - 1)
        stream.add_chunk("a")
        stream.ended_at = stream.chunk_times[-1]
        return stream

    async def metrics():
        return None

    target, jobs = Target(model="m", send=send, metrics=metrics, is_local=True), [Job("a", 1)] * 9
    run = asyncio.run(timed_run(target, jobs, concurrency=3, arrivals=[0.0] * 9))
    report = run.report(Goal())
    assert max(in_flight) == 3
    assert report.ttft_seconds.max == pytest.approx(report.seconds)  # The last to end was due at the start.
