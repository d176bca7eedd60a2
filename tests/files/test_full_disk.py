"""A limit on the size of files stands in for a full disk: writes are cut short, and then fail."""

import contextlib
import errno
import json
import resource

import pytest

from jaxserve import EngineArgs, StartupError
from jaxserve.cli import main, plan
from jaxserve.engine.recovery import incidents
from jaxserve.files import disk_cache
from jaxserve.telemetry import tracing


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    lines = []
    for module in disk_cache, tracing, incidents:
        monkeypatch.setattr(module.logger, "warning", lambda message, *values: lines.append(message % values))
    return lines


def test_the_cache_warns_once_keeps_what_it_had_and_leaves_no_stump(tmp_path, logged):
    (cache := disk_cache.DiskCache("things")).put("key", b"old")
    with room_for(100):
        for key in "key", "other":
            cache.put(key, bytes(200))
    assert cache.get("key") == b"old" and len(list((tmp_path / "things").iterdir())) == 1
    assert len(logged) == 1 and "JAXSERVE_CACHE_DIR" in logged[0]


def test_an_incident_is_still_logged_and_leaves_no_stump(tmp_path, logged):
    with room_for(10):
        incident = incidents.Incident(cause="crash", details="It fell.")
        state = incidents.CoreState(cause="crash", core_survived=False, steps=[], present=[], in_core=set())
        incidents.report(incident, state, EngineArgs("m"), blamed=None, replica=0)
    assert len(logged) == 1 and "It fell." in logged[0] and "No report could be written" in logged[0]
    assert not list((tmp_path / "incidents").iterdir())


def test_a_trace_stops_after_a_whole_event_and_can_still_be_opened(tmp_path, logged):
    with room_for(10), pytest.raises(StartupError, match="A trace cannot be written"):
        tracing.Trace.begin(str(tmp_path))
    trace = tracing.Trace.begin(str(tmp_path))
    with room_for(1000):
        for number in range(50):
            trace.record("run", number, number + 1)
        trace.end()
    [path] = tmp_path.iterdir()
    assert 0 < sum(event["name"] == "run" for event in json.loads(path.read_text())) < 50
    assert len(logged) == 1 and "the disk is full" in logged[0]


def test_any_command_that_fills_the_disk_ends_with_one_line(monkeypatch, capsys):
    def fill(parsed):
        raise OSError(errno.ENOSPC, "full", "report.json")

    monkeypatch.setattr(plan, "run", fill)
    assert main(["plan", "m", "--gpu=L4"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "report.json cannot be written, since the disk is full" in line
