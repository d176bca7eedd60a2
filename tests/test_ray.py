"""Batch inference on a real Ray cluster, which lives on loopback and has four GPUs that exist only on paper."""

import json
import os
import runpy
import signal
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import psutil
import pytest

from jaxserve import InvalidRequestError, SamplingParams, StartupError
from tests.engines import TINY, greedy, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

QUESTION = [{"role": "user", "content": "the quick brown fox"}]


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked_for.append(self.path)
        self.send_error(404)


@pytest.fixture(scope="module")
def proxy():
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.asked_for = []
        yield server


@pytest.fixture(scope="module")
def ray(proxy):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")  # Nothing starts a second cluster, without these settings.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On Linux too, this keeps Ray to loopback.
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Workers use this environment, and build no other.
        patch.setenv("RAY_worker_niceness", "0")  # Or the other tests would starve them.
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("HOME", home)
        import ray

        import jaxserve.ray

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        # Whatever Ray sends over HTTP comes to this proxy, and goes no further.
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with mock.patch.dict(os.environ, http_proxy=f"http://127.0.0.1:{proxy.server_port}", no_proxy="127.0.0.1"):
            sizes = {"num_cpus": 1, "num_gpus": 4, "object_store_memory": 200 << 20}
            jaxserve.ray.init(address="local", include_dashboard=False, _temp_dir=home, **sizes)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


@pytest.fixture
def generate(ray, tiny_model):
    from jaxserve.ray import generate

    return lambda dataset, *args, **options: generate(dataset, tiny_model, *args, **TINY | options)


@pytest.fixture
def watched(ray, monkeypatch, tmp_path):
    """Actors note every batch that they finish. The first to finish row 20 is killed before it hands that batch in."""
    import jaxserve.ray

    class Watched(jaxserve.ray.Engine):
        def __call__(self, batch):
            done = super().__call__(batch)
            tokens = done.select(["id", "choice_index", "generated_tokens"]).to_pylist()
            cores = [child.pid for child in psutil.Process().children()]
            note = {"actor": os.getpid(), "cores": cores, "gpus": os.getenv("CUDA_VISIBLE_DEVICES"), "rows": tokens}
            is_victim = 20 in batch["id"].to_pylist() and not (tmp_path / "killed").exists()
            with (tmp_path / "notes").open("a") as notes:
                notes.write(json.dumps(note | {"is_victim": is_victim}) + "\n")
            if is_victim:
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return done

    monkeypatch.setattr(jaxserve.ray, "Engine", Watched)
    return lambda: [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("num_engines", [1, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_a_killed_actor_loses_no_row_and_its_rows_draw_the_same_tokens_again(ray, generate, watched, num_engines):
    rows = [{"id": id, "prompt": None if id == 7 else "the lazy dog"} for id in range(96)]
    options = {"seed": 1, "batch_size": 8, "num_engines": num_engines, "ray_options": {"num_gpus": 2}}
    one_block = ray.data.from_items(rows, override_num_blocks=1)
    answers = generate(one_block, SamplingParams(max_tokens=8, ignore_eos=True), **options).take_all()

    assert sorted(row["id"] for row in answers) == list(range(96))
    assert [row["id"] for row in answers if row["error"]] == [7]
    tokens = {row["id"]: row["generated_tokens"] for row in answers}
    assert len({tuple(drawn) for drawn in tokens.values() if drawn and len(drawn) == 8}) == 95
    notes = watched()
    (lost,) = [note for note in notes if note["is_victim"]]
    assert [row["generated_tokens"] for row in lost["rows"]] == [tokens[id] for id in range(16, 24)]
    assert sum(note["rows"] == lost["rows"] for note in notes) == 2
    assert sum(len(note["rows"]) for note in notes) < 96 + 5 * 8  # Only the batches in hand were done twice.

    assert len({note["actor"] for note in notes}) >= 2
    assert all(len(note["gpus"].split(",")) == 2 and note["cores"] for note in notes)
    wait_until(lambda: all(is_gone(core) for note in notes for core in note["cores"]), 60)


@pytest.fixture
def answer(ray, tiny_llm, monkeypatch):
    """An actor's work, done in this process by the tests' shared engine."""
    import pyarrow

    import jaxserve.ray

    monkeypatch.setattr(jaxserve.ray, "LLM", lambda *_, **__: tiny_llm)

    def answer(rows, params, seed=None):
        engine = jaxserve.ray.Engine(jaxserve.ray._Job("tiny", {}, params, None, None, None, seed))
        return engine(pyarrow.Table.from_struct_array(pyarrow.array(rows)))

    return answer


def test_text_token_ids_and_conversations_get_the_reference_s_tokens(answer, tiny_llm, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = model.generate(ids, do_sample=False, max_new_tokens=4, eos_token_id=None)[0, ids.shape[1] :].tolist()
    for row in {"prompt": text}, {"prompt": ids[0].tolist()}, {"messages": QUESTION}:
        (result,) = answer([row | {"kept": 0.5}], greedy(4)).to_pylist()
        assert result["generated_tokens"] == expected
        assert result["generated_text"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert (result["kept"], result["num_input_tokens"], result["finish_reason"]) == (0.5, ids.shape[1], "length")


def test_a_bad_row_gets_an_error_that_names_the_cause_and_the_rest_run(answer):
    rows = {
        "messages must be": {"messages": None},
        "no tokens": {"messages": []},
        "role": {"messages": [{"content": "hello"}]},
        "maximum context length": {"messages": [{"role": "user", "content": "z" * 600}]},
        "temperature": {"messages": QUESTION, "sampling_params": {"temperature": -1}},
        "max_token'": {"messages": QUESTION, "sampling_params": {"max_token": 3}},
    }
    mixed = answer([*rows.values(), {"messages": QUESTION, "sampling_params": {"max_tokens": 3}}], greedy())
    *bad, good = mixed.to_pylist()
    for cause, result in zip(rows, bad, strict=True):
        assert cause in result["error"]
        assert (result["finish_reason"], result["generated_text"]) == ("error", None)
    assert (good["error"], len(good["generated_tokens"])) == (None, 3)
    all_bad = answer([{"prompt": 50}, {"prompt": 60}], greedy())  # These are not the two tokens of one prompt.
    assert all_bad["finish_reason"].to_pylist() == ["error", "error"]
    assert list(all_bad.schema)[1:] == list(mixed.schema)[2:]


def test_each_choice_is_a_row_with_its_logprobs(answer, tiny_llm):
    params = SamplingParams(n=2, max_tokens=3, seed=5, logprobs=0, prompt_logprobs=0)
    results = answer([{"id": 0, "prompt": None}, {"id": 1, "prompt": "an otter sleeps"}], params, seed=9).to_pylist()
    assert [(row["id"], row["choice_index"]) for row in results] == [(0, 0), (1, 0), (1, 1)]
    (output,) = tiny_llm.generate("an otter sleeps", params, use_tqdm=False)
    for row, choice in zip(results[1:], output.outputs, strict=True):
        assert [top[0]["token_id"] for top in row["logprobs"]] == row["generated_tokens"] == choice.token_ids
        assert sum(top[0]["logprob"] for top in row["logprobs"]) == pytest.approx(choice.cumulative_logprob, abs=1e-4)
        assert [top[0]["token_id"] for top in row["prompt_logprobs"][1:]] == output.prompt_token_ids[1:]


def test_a_row_s_seed_does_not_depend_on_its_neighbours(answer):
    row, params = {"id": 1, "messages": QUESTION}, SamplingParams(max_tokens=8, ignore_eos=True)
    other = {"id": 0, "messages": [QUESTION[0] | {"name": "Ann"}], "sampling_params": {"top_k": 5}}
    alone, beside, reseeded = (
        answer(rows, params, seed)["generated_tokens"][-1] for rows, seed in (([row], 1), ([other, row], 1), ([row], 2))
    )
    assert alone == beside != reseeded


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "a"}, {}, r"no column 'prompt' or 'messages'.*\['text'\]"),
        ({"prompt": "a"}, {"column": "text"}, "no column 'text'"),
        ({"prompt": "a", "messages": QUESTION}, {}, "both"),
        ({"prompt": "a", "error": "mine"}, {}, r"overwrite the columns \['error'\]"),
        ({"prompt": "a"}, {"sampling_params": {"max_tokens": 3}}, "must be a SamplingParams"),
        ({"prompt": "a"}, {"num_engines": 0}, "num_engines"),
        ({"prompt": "a"}, {"batch_size": 0}, "batch_size"),
        ({"prompt": "a"}, {"dtype": "int3"}, "dtype"),
        ({"prompt": "a"}, {"tensor_parallel_size": 8}, "needs 8 GPUs on one node, and the largest node has 4"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_engine_starts(ray, generate, row, options, cause):
    with pytest.raises((InvalidRequestError, StartupError), match=cause):
        generate(ray.data.from_items([row]), **options)


@pytest.mark.parametrize(("size", "num_engines"), [(1, 4), (3, 1)])
def test_there_are_as_many_engines_as_the_gpus_hold(ray, generate, monkeypatch, size, num_engines):
    monkeypatch.setattr(ray.data.Dataset, "map_batches", lambda *_, **asked: asked)
    asked = generate(ray.data.from_items([{"prompt": "a"}]), tensor_parallel_size=size)
    assert (asked["num_gpus"], asked["compute"].min_size) == (size, num_engines)


@pytest.mark.exhaustive
def test_a_model_that_cannot_start_ends_the_job_with_the_cause(ray, tmp_path):
    from jaxserve.ray import generate

    with pytest.raises(Exception, match=r"config\.json"):
        generate(ray.data.from_items([{"prompt": "a"}]), str(tmp_path), num_engines=1).take_all()


@pytest.mark.exhaustive
def test_the_example_answers_every_question(ray, tiny_model, monkeypatch, capsys):
    import jaxserve.ray

    generate = jaxserve.ray.generate
    monkeypatch.setattr(
        jaxserve.ray, "generate", lambda *args, **kw: generate(*args, **kw, **TINY, ray_options={"num_gpus": 0})
    )
    monkeypatch.setattr(sys, "argv", ["ray_batch.py", tiny_model])
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples/ray_batch.py"))
    printed = capsys.readouterr().out
    assert all(f"{country}: " in printed for country in names["countries"])
    assert names["row"]["error"] is None


def test_the_cluster_asked_nothing_of_the_clouds_and_its_workers_have_the_users_home(ray, proxy):
    assert ray.get(ray.remote(lambda: Path.home()).options(num_cpus=0).remote()) == Path.home()
    log = Path(ray._private.worker.global_worker.node.get_logs_dir_path(), "dashboard.log")
    wait_until(lambda: "Usage reporting is disabled" in log.read_text())  # It looks for a cloud before it says this.
    assert proxy.asked_for == []
