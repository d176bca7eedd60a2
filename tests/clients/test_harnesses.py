"""lm-evaluation-harness and guidellm against a live server. docs/internals/contributing.md says how to install them."""

import json
import os
import random
import shutil
import subprocess

import pytest

from jaxserve.bench.server_process import ServerProcess
from tests.engines import TINY, flags

pytestmark = pytest.mark.exhaustive

WORDS = "the quick brown fox jumps over the lazy dog while an otter sleeps in the river café 🦜".split()  # noqa: SIM905
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "start",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "start",
        "generation_kwargs": {"until": ["z"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run(folder, name, *arguments):
    if not (program := shutil.which(name)):
        pytest.skip(f"{name} is not on the PATH.")
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run([program, *map(str, arguments)], cwd=folder, env=os.environ | offline, check=True)


def write_tasks(folder):
    rng = random.Random(0)

    def phrase(length):
        return " ".join(rng.choices(WORDS, k=length))

    rows = [{"start": phrase(9), "endings": [phrase(2) for _ in range(3)], "answer": n % 3} for n in range(24)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **task}))


def evaluate(folder, backend, model_args):
    """The scores, and each task's answers in the order of its rows."""
    tasks = ["--tasks", *(f"{name}.yaml" for name in TASKS), "--log_samples", "--output_path", backend]
    run(folder, "lm_eval", "--model", backend, "--model_args", model_args, "--device=cpu", "--batch_size=4", *tasks)
    [report] = (folder / backend).rglob("results_*.json")
    answers = {}
    for name in TASKS:
        [samples] = report.parent.glob(f"samples_{name}_*.jsonl")
        answers[name] = [json.loads(line)["filtered_resps"] for line in samples.read_text().split("\n") if line]
    return json.loads(report.read_text())["results"], answers


def test_lm_eval_scores_the_server_as_it_scores_transformers(tiny_model, tmp_path):
    write_tasks(tmp_path)
    expected_scores, expected = evaluate(tmp_path, "hf", f"pretrained={tiny_model},dtype=float32")
    options = TINY | {"served_model_name": "tiny", "enable_tokenizer_info_endpoint": True}
    with ServerProcess(tiny_model, flags(options)) as server:  # So lm-eval uses the server's tokenizer too.
        scores, answers = evaluate(tmp_path, "local-completions", f"model=tiny,base_url={server.url}/v1/completions")

    def logprobs(rows):
        return [float(logprob) for row in rows for logprob, _ in row]

    assert logprobs(answers["pick"]) == pytest.approx(logprobs(expected["pick"]), abs=1e-3)
    assert answers["write"] == expected["write"] and any(text for [text] in answers["write"])
    for name, task in TASKS.items():
        for key in (f"{entry['metric']},none" for entry in task["metric_list"]):
            assert scores[name][key] == pytest.approx(expected_scores[name][key], rel=1e-5)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_guidellm_completes_every_request_with_the_tokens_that_it_asked_for(server, tiny_model, tmp_path, route):
    run(
        tmp_path,
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},model=tiny,request_format={route}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--tokenizer", f"kind=huggingface_auto,model={tiny_model}", "--output", "kind=json,path=report.json"),
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 6
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
