import json
import logging
import os
import re
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from jaxserve.api.batch import input_file, job, output_file
from jaxserve.api.batch.ledger import Ledger
from jaxserve.api.batch.routes import Routes
from jaxserve.cli import main
from jaxserve.errors import EngineUnavailableError
from jaxserve.files.model_files import ModelFiles
from tests.engines import TINY, flags, greedy, wait_until
from tests.tiny_model import save_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples/requests.jsonl"


def request(name, prompt="the quick", **fields):
    body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "ignore_eos": True} | fields
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}, ensure_ascii=False)


class Batch:
    """The command, run in this process on the session's engine. `sent` holds the bodies of its last run."""

    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model
        self.sent, self.has_loaded, self.on_post = [], False, lambda: None

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")

    def arguments(self, *more):
        return ["run-batch", "-i", str(self.input), "-o", str(self.output), "--model", self.model, *more]

    def run(self, *more):
        self.sent, self.has_loaded = [], False
        return main(self.arguments(*more))

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    @property
    def ids(self):
        return [result["custom_id"] for result in self.results]


@pytest.fixture
def batch(tmp_path, tiny_llm, tiny_model, monkeypatch):
    batch, post = Batch(tmp_path, tiny_model), Routes.post

    def load(_):
        batch.has_loaded = True
        return tiny_llm._front

    def spy(self, url, body, request_id):
        batch.sent.append(json.loads(body))
        batch.on_post()
        return post(self, url, body, request_id)

    monkeypatch.setattr(job, "Front", load)
    monkeypatch.setattr(tiny_llm._front, "close", lambda: None)
    monkeypatch.setattr(Routes, "post", spy)
    monkeypatch.setattr("jaxserve.cli.configure_logging", lambda *_, **__: None)
    monkeypatch.setattr(logging.getLogger("jaxserve"), "propagate", True)
    return batch


def test_the_example_gets_the_servers_answers_in_order(batch, tiny_llm, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "meant for a server")
    batch.input = EXAMPLE
    assert batch.run() == 0
    assert batch.ids == ["capital", "mood", "story"]
    assert {(result["error"], result["response"]["status_code"]) for result in batch.results} == {(None, 200)}
    _, mood, story = (result["response"]["body"] for result in batch.results)
    assert ChatCompletion.model_validate(mood).choices[0].message.content in ("good", "bad")
    expected = tiny_llm.generate("Once upon a time", greedy(16, ignore_eos=False))[0].outputs[0].text
    assert Completion.model_validate(story).choices[0].text == expected


def test_each_bad_line_gets_an_error_with_its_number_and_the_rest_run(batch, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_BODY_BYTES", 1000)
    good = json.loads(request("x"))
    lines = [
        (request("slow", max_tokens=40), "slow", None),
        ('{"custom_id": "cut', None, "The line is not valid JSON"),
        ("[1]", None, "must be a JSON object"),
        ("[" * 200 + "]" * 200, None, "must be a JSON object"),
        (request(7), None, "custom_id must be a string, and is 7"),
        (request("slow"), None, "Line 1 already has the custom_id 'slow'"),
        (request("slow", max_tokens=40), None, "Line 1 already has"),
        (request("long", "a" * 3000), None, "over the limit"),
        (request("latin", "caf\udce9"), "latin", "not UTF-8"),
        (json.dumps(good | {"custom_id": "get", "method": "GET"}), "get", "method must be POST"),
        (json.dumps(good | {"custom_id": "route", "url": "/v1/nothing"}), "route", "one of /v1/"),
        (json.dumps(good | {"custom_id": "health", "url": "/health"}), "health", "one of /v1/"),
        ('{"custom_id": "empty", "url": "/v1/completions"}', "empty", "body must be a JSON object, and is missing"),
        (request("stream", stream=True), "stream", "cannot stream"),
        (request("hot", temperature=-1), "hot", "temperature"),
        (request("nan", temperature=float("nan")), "nan", "temperature"),
        (request("other", model="gpt-4o"), "other", "is not served here"),
        (request("\x00\n🦜\u2028"), "\x00\n🦜\u2028", None),
    ]
    batch.write(*(text for text, _, _ in lines))
    assert batch.run() == 0
    assert batch.ids == [custom_id for _, custom_id, _ in lines]
    assert len({result["id"] for result in batch.results}) == len(lines)
    for number, (result, (_, _, problem)) in enumerate(zip(batch.results, lines, strict=True), 1):
        if problem:
            assert result["error"]["line"] == number
            assert result["error"]["message"].startswith(f"Line {number}: ") and problem in result["error"]["message"]
        else:
            assert result["error"] is None and result["response"]["body"]["choices"]


@pytest.mark.parametrize(
    ("encoding", "gap"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r"), ("utf-8", " \n\t\n\ufeff")]
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(batch, encoding, gap):
    batch.input.write_bytes(gap.join([request("a", "café\x85🦜"), request("b")]).encode(encoding))
    assert batch.run() == 0
    assert [body["prompt"] for body in batch.sent] == ["café\x85🦜", "the quick"]
    assert batch.ids == ["a", "b"]


def test_the_input_may_be_a_pipe(batch):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write(request("a"))
        pipe.close()
        batch.input = f"/dev/fd/{reading}"
        assert batch.run() == 0
    assert batch.ids == ["a"]


def test_cut_off_anywhere_it_keeps_every_whole_answer_and_runs_only_the_rest(batch):
    batch.write(request("é", "0"), "bad", request("b", "1"), request("c", "2"))
    batch.run()
    first, error, second, third = batch.output.read_bytes().splitlines(keepends=True)
    third = third.replace(b'"created":', b'"created":-')  # A second answer within the second would be just like it.
    written = third + error + first + second
    ends = {"2": len(third), "0": len(third + error + first), "1": len(written)}
    in_a_character = written.index("é".encode()) + 1
    cuts = [0, 1, 30, len(third + error) - 1, in_a_character, *(end - n for end in ends.values() for n in (0, 1, 2))]
    for cut, zeros in [*((cut, 0) for cut in cuts), (len(third), 50), (len(third) + 5, 50)]:
        batch.output.write_bytes(written[:cut] + bytes(zeros))
        assert batch.run() == 0
        assert batch.ids == ["é", None, "b", "c"]
        assert {body["prompt"] for body in batch.sent} == {prompt for prompt, end in ends.items() if cut < end - 1}
        assert (third in batch.output.read_bytes()) == (cut >= len(third) - 1)
        assert batch.has_loaded == bool(batch.sent)


def test_a_killed_job_finishes_with_each_custom_id_once(batch):
    names = [f"r{number}" for number in range(200)]
    batch.write(
        *(request(name, max_tokens=300 if number == 199 else 1 + number % 7) for number, name in enumerate(names))
    )
    with subprocess.Popen([sys.executable, "-m", "jaxserve", *batch.arguments(*flags(TINY))]) as process:
        try:
            wait_until(lambda: process.poll() is not None or (batch.output.exists() and batch.output.stat().st_size))
        finally:
            process.kill()
    kept = batch.output.read_bytes().split(b"\n")[:-1]
    assert batch.run() == 0
    assert batch.ids == names
    assert 0 < len(batch.sent) == len(names) - len(kept) < len(names)
    assert set(kept) <= set(batch.output.read_bytes().splitlines())


def test_a_second_run_takes_up_mended_failed_and_new_lines(batch):
    batch.write(request("a"), '{"custom_id": "b"', request("c", model="gpt-4o"))
    batch.run()
    answer = batch.results[0]
    batch.output.chmod(0o640)
    batch.write(request("new"), request("a"), request("b"), request("c", model="gpt-4o"))
    assert batch.run("--served-model-name", "gpt-4o") == 0
    assert (batch.ids, len(batch.sent), batch.results[1]) == (["new", "a", "b", "c"], 3, answer)
    assert not any(result["error"] for result in batch.results)
    assert batch.output.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda batch: batch.write(request("b"), request("a", "another prompt")),
            "on line 2 of the input, has changed",
        ),
        (lambda batch: batch.output.write_text("My notes, with no newline"), "is not a result of run-batch"),
        (lambda batch: batch.output.write_text(request("a")), "is not a result of run-batch"),
        (lambda batch: setattr(batch, "output", batch.input), "both the input and the output"),
        (lambda batch: batch.input.unlink(), "Cannot read"),
        (lambda batch: setattr(batch, "input", "https://files.invalid/in.jsonl"), "not URLs"),
    ],
)
def test_a_mistake_with_the_files_gets_one_line_before_the_model_loads(batch, capsys, change, message):
    batch.write(request("a"))
    batch.run()
    change(batch)
    before = batch.output.read_bytes()
    capsys.readouterr()
    assert (batch.run(), batch.has_loaded) == (1, False)
    assert re.fullmatch(f"jaxserve: error: .*{message}.*\n", capsys.readouterr().err)
    assert batch.output.read_bytes() == before


def test_one_output_takes_one_job_at_a_time_even_after_it_was_replaced(batch, capsys):
    batch.write("bad")
    assert batch.run() == 1  # Nothing was answered.
    with closing(Ledger()) as ledger, closing(output_file.OutputFile(str(batch.output), ledger)) as held:
        for _ in range(2):
            assert batch.run() == 1
            assert "Another job is writing" in capsys.readouterr().err
            held.resume()
    assert batch.results == []


def test_a_full_disk_gets_one_line_and_leaves_only_whole_results(batch):
    batch.write(*["bad"] * 50)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))"
    code = f"from jaxserve.cli import main; import jaxserve.api.batch.job; {limit}; raise SystemExit(main())"
    done = subprocess.run([sys.executable, "-B", "-c", code, *batch.arguments()], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"jaxserve: error: Cannot write {batch.output}: File too large.")
    assert 0 < len(batch.results) < 50


def test_with_no_room_for_a_copy_the_results_stay_as_they_came(batch, monkeypatch, caplog):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(output_file.os, "pread", no_room)
    batch.write(request("slow", max_tokens=100), request("quick"))
    assert batch.run() == 0
    assert batch.ids == ["quick", "slow"]
    assert "complete, but not in the input's order: No space left" in caplog.text
    assert len(list(batch.output.parent.iterdir())) == 2


def test_an_engine_that_is_gone_stops_the_job_and_fails_no_line(batch, tiny_llm, monkeypatch, capsys):
    def gone(*_):
        raise EngineUnavailableError("No core could start.")

    batch.write(request("a"), request("b"))
    monkeypatch.setattr(tiny_llm._front, "submit", gone)
    assert batch.run() == 1
    assert "No core could start. Run the same command" in capsys.readouterr().err
    assert batch.results == []


def test_only_a_window_of_lines_is_in_flight(batch, tiny_llm):
    in_flight = []
    batch.on_post = lambda: in_flight.append(len(batch.sent) - len(batch.results))
    batch.write(*(request(str(number), max_tokens=8) for number in range(60)))
    assert batch.run() == 0
    assert len(in_flight) == 60 and 1 < max(in_flight) <= 2 * TINY["max_num_seqs"]


@pytest.mark.parametrize("name", ["input", "output"])
def test_a_file_that_is_emptied_under_the_job_is_never_called_done(batch, capsys, name):
    batch.write(*(request(str(number), user="x" * 1000) for number in range(60)))
    batch.on_post = lambda: len(batch.sent) == 30 and getattr(batch, name).write_text("")
    assert batch.run() == 1
    assert f"{getattr(batch, name)} changed while the job ran" in capsys.readouterr().err


def test_an_output_that_is_deleted_under_the_job_is_written_again(batch):
    batch.write(request("slow", max_tokens=20), request("quick"))
    batch.on_post = lambda: batch.output.unlink(missing_ok=True)
    assert batch.run() == 0
    assert batch.ids == ["slow", "quick"]


def test_a_job_does_not_resume_under_settings_that_change_its_answers(batch, tiny_llm, monkeypatch, capsys):
    batch.write(request("a"))
    assert batch.run() == 0
    before, front = batch.output.read_bytes(), tiny_llm._front
    batch.write(request("a"), request("b"))
    with monkeypatch.context() as patch:
        patch.setattr(front, "info", msgspec.structs.replace(front.info, dtype="bfloat16"))
        patch.setattr(front.admission, "sampling_defaults", {"top_k": 3})
        assert batch.run() != 0
    assert "other settings: --dtype, sampling defaults." in capsys.readouterr().err
    assert batch.output.read_bytes() == before
    assert (batch.run(), batch.ids) == (0, ["a", "b"])


def test_an_answer_whose_line_was_removed_is_kept_after_the_others(batch, caplog):
    batch.write(request("a"), request("b"))
    batch.run()
    first = batch.results[0]
    batch.write(request("c", "the lazy"), request("b"))
    assert (batch.run(), batch.ids, [body["prompt"] for body in batch.sent]) == (0, ["c", "b", "a"], ["the lazy"])
    assert batch.results[2] == first
    assert "1 of its answers are to lines that" in caplog.text
    batch.write(request("a"), request("b"), request("c", "the lazy"))
    assert (batch.run(), batch.ids, batch.has_loaded) == (0, ["a", "b", "c"], False)


@pytest.mark.parametrize("more", [[], [request("b")]], ids=["complete", "incomplete"])
def test_another_path_resumes_only_if_its_files_are_the_same(batch, tiny_llm, tmp_path, monkeypatch, capsys, more):
    batch.write(request("a"))
    batch.run()
    before = batch.output.read_bytes()
    batch.write(request("a"), *more)
    copy = shutil.copytree(batch.model, tmp_path / "copy")
    other = save_tiny_model(tmp_path / "other", seed=1)

    def run_with(folder):
        batch.model = str(folder)
        monkeypatch.setattr(tiny_llm._front.replicas.recipe, "files", ModelFiles(str(folder)))
        return batch.run()

    assert (run_with(other), batch.output.read_bytes()) == (1, before)
    assert "other settings: weights." in capsys.readouterr().err
    assert (run_with(copy), len(batch.sent)) == (0, len(more))
    assert batch.output.read_bytes().startswith(before)


def test_an_adapter_that_made_an_answer_may_not_change_and_others_may(batch, monkeypatch, capsys):
    stamps = {batch.model: "1", "unused": "1"}
    monkeypatch.setattr(job, "adapter_stamps", lambda _: stamps.copy())
    batch.write(request("a", model=batch.model))
    batch.run()
    stamps["unused"] = "2"
    batch.write(request("a", model=batch.model), request("b"))
    assert batch.run() == 0
    stamps[batch.model] = "2"
    batch.write(request("a", model=batch.model), request("c"))
    assert batch.run() == 1
    assert "other settings: the adapter" in capsys.readouterr().err
