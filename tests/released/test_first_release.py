"""The two promises to users: programs that followed the first release's docs run, and what it stored opens."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import msgspec
import pytest

import jaxserve
from jaxserve import LLM
from jaxserve.bench.report import Report
from jaxserve.cli import main
from tests.engines import REAL_MODEL, TINY, core_pid, flags, greedy, random_prompts, wait_until

PROGRAMS, STORED = Path(__file__).parent / "programs", Path(__file__).parent / "stored"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, replacements, *arguments):
        source = (PROGRAMS / f"{name}.py").read_text()
        for old, new in replacements.items():
            source = source.replace(old, new)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        exec(compile(source, name, "exec"), {"__name__": "__main__"})
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        *[("readme_client", ""), ("responses_client", ""), ("messages_client", ""), ("tools_client", "get_time")],
        ("example_openai_client", "Advice(wear="),
    ],
)
def test_its_clients_run(run, server, name, printed):
    output = run(name, {"http://127.0.0.1:8000": server.url, REAL_MODEL: "tiny"})
    assert output.strip() and printed in output


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        *[("readme_offline", "Paris"), ("usage_batch", "\n"), ("usage_async", " "), ("structured_output", "is_sweet=")],
        *[("example_offline_batch", "Name three fruits. -> "), ("example_async_streaming", "To make tea, first -> ")],
    ],
)
def test_its_scripts_run(run, quick_cores, monkeypatch, name, printed):
    small = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "max_model_len": 256, "standby_core": False, "seed": 0}
    for maker in "LLM", "AsyncEngineArgs":
        monkeypatch.setitem(vars(jaxserve), maker, partial(getattr(jaxserve, maker), **small))
    assert printed in run(name, {})


def test_its_training_step_runs(run, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("training_step", {REAL_MODEL: tiny_model, "504, 3575, 282, 4649": "50, 35, 28, 46"})
    assert (tmp_path / "tuned/jaxserve.json").exists()


def test_its_checkpoint_gives_the_answers_that_it_gave_and_its_batch_job_resumes(quick_cores, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "job"))
    stored = Path("results.jsonl").read_text()
    assert (
        main(["run-batch", "-i", "requests.jsonl", "-o", "results.jsonl", "--model", "checkpoint", *flags(TINY)]) == 0
    )
    assert Path("results.jsonl").read_text().startswith(stored)
    results = [
        json.loads(line)["response"]["body"]["choices"][0] for line in Path("results.jsonl").read_bytes().splitlines()
    ]
    for earlier, now in zip(results[:2], results[2:], strict=True):  # The last two lines ask the same again.
        assert now["text"] == earlier["text"]
        assert now["logprobs"]["token_logprobs"] == pytest.approx(earlier["logprobs"]["token_logprobs"], abs=1e-3)


def test_its_benchmark_report_is_read_whole():
    stored = (STORED / "bench.json").read_text()
    assert json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=Report))) == json.loads(stored)


def test_its_incident_report_stays_and_a_new_one_has_the_same_form(tiny_model, tmp_path):
    stored = json.loads(Path(shutil.copy(STORED / "incident.json", tmp_path)).read_text())
    with LLM(tiny_model, **TINY, incident_dir=tmp_path) as llm:
        os.kill(core_pid(llm), signal.SIGKILL)
        llm.generate(random_prompts(3), greedy(2))
    [new] = wait_until(lambda: set(tmp_path.glob("*.json")) - {tmp_path / "incident.json"})
    written = json.loads(new.read_text())
    assert json.loads((tmp_path / "incident.json").read_text()) == stored
    assert {name: type(written[name]) for name in stored} == {name: type(value) for name, value in stored.items()}
    assert written["version"] == stored["version"] == 1
