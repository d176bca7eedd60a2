"""The driver, on parts that need no device."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxserve.bench.gpu_check.cases import Context
from jaxserve.bench.gpu_check.driver import command
from jaxserve.bench.gpu_check.driver.messages import Task
from jaxserve.bench.gpu_check.driver.process import run_part
from jaxserve.bench.gpu_check.driver.report import Progress, Report, read_report
from jaxserve.bench.gpu_check.driver.schedule import next_turn
from jaxserve.bench.gpu_check.parts import DESCRIBE_DEVICE, PARTS, RUN_SECONDS, Part
from jaxserve.pallas_kernels import tuning

SAMPLES = "tests.bench.sample_parts"
SAMPLE_PARTS = {
    **{name: Part(SAMPLES, name, 30) for name in ("troubled", "broken", "sound", "kills_the_driver")},
    "search": Part(SAMPLES, "raising", 30, is_search=True),
    "hurried": Part(SAMPLES, "sound", 1e-9),
}
RELEASED = Path(__file__).parents[1] / "released/stored/gpu_check.json"


def use_samples(set_attribute=setattr):
    set_attribute(command, "PARTS", SAMPLE_PARTS)
    set_attribute(command, "DESCRIBE_DEVICE", Part(SAMPLES, "describe", 30))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def check(path, monkeypatch):
    use_samples(monkeypatch.setattr)
    return lambda *arguments: command.main(["--output", str(path), *map(str, arguments)])


def test_an_error_a_crash_and_a_hang_each_cost_one_case_and_keep_their_tails(check, path):
    assert check("--only", "troubled", "broken", "--only", "sound") == command.FAILED
    report = read_report(path)
    troubled, broken, sound = (progress.findings for progress in report.parts.values())
    assert "KeyError: 'absent'" in troubled["raises"]["error_tail"]
    assert "signal 9" in troubled["crashes"]["problem"]
    assert "last words" in troubled["crashes"]["error_tail"]
    assert "in wait" in troubled["hangs"]["error_tail"]
    assert "problem" not in troubled["passes"] | broken["passes"]
    assert "no more cases" in broken["between cases"]["error_tail"]
    assert {part: len(problems) for part, problems in report.problems.items()} == {"troubled": 3, "broken": 1}
    assert (sound["timed"]["of_roofline"], sound["derived"]["twice"]) == (0.5, 100)
    assert "last words" in path.with_suffix(".log").read_text()


def test_a_part_stops_when_its_share_is_used_and_goes_on_in_spare_time(check, path):
    assert check("--only", "hurried") == 0
    findings = read_report(path).parts["hurried"].findings
    assert findings["timed"]["pid"] != findings["derived"]["pid"]
    assert findings["derived"]["twice"] == 100


def test_a_run_that_is_killed_goes_on_from_its_report_alone(check, path, tmp_path, monkeypatch):
    earlier = tmp_path / "earlier.json"
    program = "from tests.bench.test_gpu_check import *; use_samples(); command.main()"
    only = "--only", "sound", "kills_the_driver"
    monkeypatch.setenv("SAMPLE_REPORT", str(earlier))
    assert subprocess.run([sys.executable, "-c", program, "--output", earlier, *only]).returncode == -9
    before = read_report(earlier).parts
    assert list(before["kills_the_driver"].findings) == ["before"]

    monkeypatch.delenv("SAMPLE_REPORT")
    assert check("--resume", earlier, *only) == 0
    after = read_report(path).parts
    assert after["sound"] == before["sound"]
    assert after["kills_the_driver"].findings["before"] == before["kills_the_driver"].findings["before"]
    assert list(after["kills_the_driver"].findings) == ["before", "after"]


def test_a_part_begins_again_if_asked_or_if_it_was_left_unfinished_on_another_card(check, path):
    def stored(is_finished):
        return Progress(device={"kind": "another"}, is_finished=is_finished, findings={"old": {"problem": "wrong"}})

    parts = {"sound": stored(False), "search": stored(True), "troubled": stored(True)}
    Report(rehearsal=False, parts=parts, problems={"sound": ["old: wrong"]}).write(path)
    assert check("--resume", path, "--only", "sound", "search", "troubled", "--again", "search") == 0
    findings = {name: list(progress.findings) for name, progress in read_report(path).parts.items()}
    assert findings == {"sound": ["timed", "derived"], "search": ["raises"], "troubled": ["old"]}


def test_a_case_that_the_deadline_cuts_short_is_left_for_the_next_run(path):
    context = Context(is_rehearsal=True, findings={"raises": {}, "crashes": {}})
    task = Task(part=SAMPLE_PARTS["troubled"], context=context, seconds=30)
    with path.open("wb") as log:
        assert not run_part(task, deadline=time.monotonic() + 0.4, log=log, on_finding=pytest.fail)


def test_every_part_gets_its_share_within_three_runs():
    report = Report(rehearsal=False)
    runs = []
    for _ in range(3):
        seconds_left = RUN_SECONDS - DESCRIBE_DEVICE.seconds
        runs.append([])
        while turn := next_turn(PARTS, report, seconds_left):
            name, allowed = turn
            progress = report.parts.setdefault(name, Progress(device={}))
            taken = min(allowed, PARTS[name].seconds)
            progress.seconds += taken
            progress.is_finished = progress.seconds >= PARTS[name].seconds
            seconds_left -= taken
            runs[-1].append(name)
    assert all(report.parts[name].is_finished for name in PARTS)
    assert {"engine", "profile", "faults"} <= set(runs[0])  # They share their programs.


def test_a_part_that_has_used_its_share_waits_for_all_the_others():
    report = Report(rehearsal=False, parts={"check": Progress(device={}, seconds=1000)})
    assert next_turn(PARTS, report, RUN_SECONDS)[0] == "engine"


def test_tiles_are_written_from_an_unfinished_search(path, tmp_path, monkeypatch):
    use_samples(monkeypatch.setattr)
    monkeypatch.setattr(tuning, "PACKAGE", tmp_path)
    Report(rehearsal=False, parts={"search": Progress(device={"kind": "card"}, findings={"wide": {}})}).write(path)
    assert command.main(["--write-tiles", str(path)]) == 0
    assert (tmp_path / "tuned/card.json").read_text() == "wide"


def test_a_report_of_the_first_release_is_shown(capsys):
    assert command.main(["--show", str(RELEASED)]) == 0
    timing = json.loads(RELEASED.read_text())["matmul"][0]
    assert f"ours_us {timing['ours_us']:.0f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "arguments", "message"),
    [
        (RELEASED.read_text(), ["--resume"], "Only --show reads it"),
        ('{"format": "jaxserve-gpu-check", "version": 3}', ["--show"], "has version 3"),
        ('{"format": "jaxserve-bench", "version": 1}', ["--show"], "is not a report of gpu_check"),
        ('{"format": "jaxserve-gpu-check", "vers', ["--resume"], "cannot be read as a report"),
        ('{"format": "jaxserve-gpu-check", "version": 2, "rehearsal": true}', ["--resume"], "cannot share a report"),
        ('{"format": "jaxserve-gpu-check", "version": 2, "rehearsal": true}', ["--write-tiles"], "of a rehearsal"),
        ("", ["--rehearse", "--show"], "no other option"),
        ("", ["--again", "check", "--output"], "needs --resume"),
        ("", ["--seconds", "nan", "--output"], "positive number"),
    ],
    ids=lambda value: "" if "{" in value else None,
)
def test_bad_input_is_refused_with_its_cause(stored, arguments, message, path, capsys):
    path.write_text(stored)
    with pytest.raises(SystemExit):
        command.main([*arguments, str(path)])
    assert message in capsys.readouterr().err
    assert path.read_text() == stored
