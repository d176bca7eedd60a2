import asyncio
import shlex
import sys
from datetime import UTC, datetime

import msgspec
import pytest

from jaxserve.bench.sweep.closer import look_closer
from jaxserve.bench.sweep.findings import Findings
from jaxserve.bench.sweep.plan import Plan, Slo
from jaxserve.bench.sweep.rounds import Results, Sample, sweep
from jaxserve.bench.sweep.servers import Server
from jaxserve.errors import StartupError
from tests.bench import pretend_server
from tests.bench.pretend_server import answer, pretending

SMALL = {"loads": [1, 4], "input_len": 8, "output_len": 4, "percentile": 50, "rounds": 2}


def started(name, diary):
    words = [sys.executable, "-S", pretend_server.__file__, "{port}", name, str(diary)]
    return Server(name, command=f"{shlex.join(words)}; true")  # So that it is a child of the shell.


@pytest.mark.parametrize(
    "changes", [{}, {"chat": True, "turns": 3, "prefix_len": 9}, {"unit": "requests/s", "loads": [500], "seconds": 0}]
)
def test_running_servers_get_the_same_requests_and_no_prompt_comes_twice(changes):
    plan = Plan(**SMALL | changes)
    with pretending("a") as first, pretending("b") as second:
        servers = [Server("A", url=first.url, key="a"), Server("B", url=second.url, key="b")]
        results = asyncio.run(sweep(servers, plan))
        assert asyncio.run(look_closer(servers, plan)) == []
    ours, theirs = ([str(call.get("prompt") or call["messages"]) for call in s.calls[1:]] for s in (first, second))
    assert len(set(ours)) == len(ours)
    assert len(set(ours) & set(theirs)) == 2 * sum(map(plan.requests, plan.loads))  # All but those to warm up.
    assert all(sample.output_tokens == sample.asked_tokens > 0 for sample in results.samples)


def test_started_servers_take_turns_with_the_device_in_alternating_order(tmp_path):
    diary = tmp_path / "diary"
    results = asyncio.run(sweep([started("A", diary), started("B", diary)], Plan(**SMALL | {"rounds": 3})))
    assert diary.read_text().split() == ["A", "B", "B", "A", "A", "B"]
    assert not any(sample.errors for sample in results.samples)


def test_a_server_that_is_lost_later_costs_only_its_own_round(tmp_path):
    diary = tmp_path / "diary"
    once = Server("B", command=f"mkdir {tmp_path}/once || exit; {started('B', diary).command}")
    findings = Findings(asyncio.run(sweep([started("A", diary), once], Plan(**SMALL))), Slo(ttft_ms=1e6))
    assert "A meets it up to 4 streams" in repr(findings) and "B misses it at the lowest load" in repr(findings)
    assert findings.table()[3][2] == "10, and 10 failed" and findings.table()[3][5] == "too few"


def test_nothing_is_started_beside_a_running_server_or_after_a_wrong_key(tmp_path):
    with pretending("right") as peer:
        running = Server("peer", url=peer.url, key="wrong-secret")
        with pytest.raises(StartupError, match="peer is running on this machine"):
            asyncio.run(sweep([started("A", tmp_path / "diary"), running], Plan(**SMALL)))
        with pytest.raises(StartupError, match=r"peer cannot be measured.*401") as error:
            asyncio.run(sweep([running], Plan(**SMALL)))
    assert "secret" not in f"{error.value}{running}" and not (tmp_path / "diary").exists()


def test_a_command_that_ends_says_why():
    with pytest.raises(StartupError, match="status 3 before it was ready:\nno device"):
        asyncio.run(sweep([Server("A", command="echo no device; exit 3 # {port}")], Plan(**SMALL)))


def test_the_report_holds_no_key_or_address_and_a_servers_words_stay_text(tmp_path):
    with pretending("my-secret") as peer:
        peer.answer = lambda body: (500, "<script>my-secret") if len(peer.calls) == 12 else answer(body)
        results = asyncio.run(sweep([Server("<b>$\\x$", url=peer.url, key="my-secret")], Plan(**SMALL)))
    page = Findings(results, Slo(e2el_ms=1e6)).save(tmp_path)
    html, data = page.read_text(), page.with_suffix(".json").read_text()
    assert "failed: HTTP 500: &lt;script&gt;***" in html and "<b>" not in html and "data:image/png" in html
    assert not any(word in html + data for word in ("my-secret", "127.0.0.1"))
    assert msgspec.json.decode(data, type=Results) == results


@pytest.mark.parametrize(("percentile", "requests"), [(50, 20), (90, 100), (99, 1000), (99.9, 10_000)])
def test_ten_requests_lie_beyond_the_percentile(percentile, requests):
    plan = Plan(**SMALL | {"percentile": percentile, "rounds": 3})
    assert requests == plan.enough <= 3 * plan.requests(1) and plan.requests(4000) == 12_000


def findings_of(slo, **servers):
    """Each server gives, for each load, each round's tokens a second and TTFT."""
    samples = [
        Sample(
            server=server,
            load=load,
            round=number,
            seconds=1,
            client_cpu_seconds=0,
            errors={},
            prompt_tokens=50 * len(server),
            cached_tokens=0,
            output_tokens=rate,
            asked_tokens=100,
            milliseconds={"ttft": [ttft] * 10, "tpot": [1] * 10, "e2el": [1] * 10},
        )
        for server, loads in servers.items()
        for load, rounds in zip([1, 4, 16], loads, strict=True)
        for number, (rate, ttft) in enumerate(rounds)
    ]
    plan = Plan(**SMALL | {"loads": [1, 4, 16]})
    return Findings(
        Results(date=datetime.now(UTC), plan=plan, servers=dict.fromkeys(servers, ""), samples=samples), slo
    )


def test_the_verdict_names_the_last_load_before_a_miss_and_its_doubts():
    quick, mixed, slow = [(100, 10), (100, 10)], [(90, 10), (110, 70)], [(100, 99), (100, 99)]
    findings = findings_of(Slo(ttft_ms=50), A=[quick, mixed, slow], B=[quick, slow, quick], CC=[[(50, 1)] * 2] * 3)
    assert list(findings.verdicts())[1:] == [
        "A meets it up to 4 streams, with 100 output tokens a second. A round missed it there.",
        "B meets it up to 1 stream, with 100 output tokens a second.",
        "CC meets it up to 16 streams, with 50 output tokens a second. That is the highest load tried.",
        "At its best, A has 1.00 times the throughput of B. Their rounds overlap, so that may be noise.",
        "At its best, A has 2.00 times the throughput of CC.",
    ]
    assert findings.table()[2][4:6] == ["100 (90 to 110)", "40.0 (10.0 to 70.0)"]
    short, lengths = findings.warnings()
    assert short.startswith("CC made 50% of the tokens") and "5.0 on B, 10.0 on CC" in lengths


@pytest.mark.parametrize("changes", [{"loads": [4, 1]}, {"loads": [0.5]}, {"rounds": 1}, {"percentile": 100}])
def test_a_plan_that_could_not_give_its_figures_is_refused(changes):
    with pytest.raises(StartupError):
        Plan(**SMALL | changes)
