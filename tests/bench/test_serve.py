"""`jaxserve bench serve`, on the command lines of `vllm bench serve`."""

import base64
import io
import json
import shlex
from itertools import pairwise
from pathlib import Path
from statistics import fmean, pstdev

import pytest
from PIL import Image

from jaxserve.bench.load import arrival_times
from jaxserve.bench.measure import Run
from jaxserve.bench.routes import BACKENDS
from jaxserve.bench.serve import results
from jaxserve.bench.serve.datasets import DATASETS
from jaxserve.bench.serve.given import Given
from jaxserve.bench.serve.pace import Pace
from jaxserve.bench.stream import Stream
from jaxserve.bench.words import WORDS, as_words
from jaxserve.bench.workloads import Job
from jaxserve.cli import bench_serve, bench_values, build_parser, main
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.tokenizer import Tokenizer
from tests.bench.pretend_server import answer, events, pretending
from tests.engines import REAL_MODEL

# The flags, backends and datasets of vLLM 0.36.
FLAGS = (Path(__file__).parent / "vllm_bench_serve_flags.txt").read_text().split()
VLLM_BACKENDS = """vllm openai openai-chat openai-responses openai-audio openai-embeddings openai-embeddings-chat
    openai-embeddings-clip openai-embeddings-vlm2vec infinity-embeddings infinity-embeddings-clip vllm-pooling
    vllm-rerank vllm-systemone openai-decisions"""
VLLM_DATASETS = """sharegpt burstgpt random random-mm random-rerank hf custom custom_audio custom_image
    prefix_repetition spec_bench speed_bench timed_trace"""


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in bench_values.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pretend():
    with pretending() as server:
        yield server


def serve(server, line, status=0):
    """The saved result."""
    saving = "--skip-peaks", "--save-result", "--save-detailed", "--result-filename=result.json"
    assert main(["bench", "serve", f"--base-url={server.url}", *saving, *shlex.split(line)]) == status
    return json.loads(Path("result.json").read_text())


def sent(pretend, line):
    """The timed requests, in order."""
    pretend.calls.clear()
    serve(pretend, f"--max-concurrency 1 {line}")
    return pretend.calls[1:]


def write_lines(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\r\n" for record in records), encoding="utf-8-sig")


def test_every_flag_backend_and_dataset_of_vllm_is_taken_or_refused_with_advice():
    assert set(FLAGS) <= set(build_parser().commands["bench"].commands["serve"].flags)
    assert set(VLLM_BACKENDS.split()) == {*BACKENDS, *" ".join(bench_serve.REFUSED_BACKENDS).split()}
    assert set(VLLM_DATASETS.split()) <= {*DATASETS, *" ".join(bench_serve.REFUSED_DATASETS).split()}
    assert (set(bench_serve.BACKENDS), set(bench_serve.DATASETS)) == (set(BACKENDS), set(DATASETS))
    assert bench_values.kinds_of_time(",".join(results.TIMES)) == list(results.TIMES)


def test_a_line_of_vllms_prints_and_saves_its_figures_under_its_names(server, tiny_model, capsys):
    port = server.url.rpartition(":")[2]
    line = f"""bench serve --backend vllm --host 127.0.0.1 --port {port} --endpoint /v1/completions --model {tiny_model}
        --served-model-name tiny --dataset-name random --random-input-len 20 --random-output-len 6 --num-prompts 5
        --ignore-eos --request-rate inf --max_concurrency 2 --percentile-metrics ttft,tpot,itl,e2el --trust-remote-code
        --metric-percentiles 90,99.9 --goodput e2el:600000 --save-result --result-dir log --metadata version=0.3.3
        --skip-peaks"""
    assert main(line.split()) == 0
    [path] = Path("log").glob(f"vllm-infqps-concurrency2-{Path(tiny_model).name}-*.json")
    saved, printed = json.loads(path.read_text()), capsys.readouterr()
    assert (saved["completed"], saved["total_input_tokens"], saved["total_output_tokens"]) == (5, 100, 30)
    assert (saved["request_rate"], saved["max_concurrency"], saved["version"]) == ("inf", 2, "0.3.3")
    assert saved["request_goodput"] == saved["request_throughput"] and "ttfts" not in saved
    for label, name in {
        "Output token throughput (tok/s):": "output_throughput",
        "Mean TPOT (ms):": "mean_tpot_ms",
        "Median ITL (ms):": "median_itl_ms",
        "P99.9 E2EL (ms):": "p99.9_e2el_ms",
        "P90 TTFT (ms):": "p90_ttft_ms",
    }.items():
        assert f"\n{label:<40} {saved[name]:.2f}\n" in printed.out
    assert "no effect on this run: --trust-remote-code.\n" in printed.err


def test_figures_follow_vllms_definitions():
    streams = [
        Stream(started_at=10, chunk_times=[10.1, 10.14, 10.18], prompt_tokens=3, output_tokens=5),
        Stream(started_at=10.5, waited=0.5, chunk_times=[11.5], prompt_tokens=4, output_tokens=1),
        Stream(started_at=10, chunk_times=[12], prompt_tokens=9, output_tokens=9, error="gone"),
    ]
    run = Run(model="m", streams=streams, seconds=2, is_paced=True, before=None, after=None)
    wanted = results.Wanted(generates=True, times=list(results.TIMES), percentiles=[100], limits={"ttft": 0.5})
    expected = {
        "completed": 2,
        "failed": 1,
        "request_goodput": 0.5,
        "output_throughput": 3,
        "total_token_throughput": 6.5,
        "mean_ttft_ms": 550,
        "std_ttft_ms": 450,
        "mean_tpot_ms": 20,
        "mean_itl_ms": 40,
        "median_e2el_ms": 590,
        "p100_client_queue_time_ms": 500,
        "p100_e2el_including_client_queue_ms": 1500,
        "max_output_tokens_per_s": 5,
        "max_concurrent_requests": 2,
    }
    figures = results.figures(run, wanted)
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("backend", ["openai", "openai-chat", "openai-responses"])
def test_an_agents_turns_each_find_the_conversation_so_far_in_the_cache(server, backend):
    line = "--dataset-name agent --agent-turns 3 --num-prompts 5 --prefix-len 20 --input-len 5 --output-len 4"
    saved = serve(server, f"--backend {backend} {line} --max-concurrency 1")
    lengths, cached = saved["input_lens"], saved["cached_lens"]
    assert saved["output_lens"] == [4] * 5 and lengths[0] < lengths[1] < lengths[2] > lengths[3]
    assert cached[0] < 32 <= cached[3] and all(cached[turn] > lengths[turn - 1] - 17 for turn in (1, 2, 4))


def test_a_turn_holds_the_servers_own_reply_and_none_follows_a_failure(pretend):
    pretend.answer = lambda body: (500, "no") if len(body["messages"]) > 4 else answer(body)
    saved = serve(pretend, "--endpoint /v1/chat/completions --dataset-name agent --num-prompts 4 --output-len 2", 1)
    assert pretend.calls[2]["messages"][2] == {"role": "assistant", "content": " x x"}
    assert saved["errors"] == ["", "", "HTTP 500: no", "An earlier turn failed."]
    assert [len(gaps) for gaps in saved["itls"]] == [1, 1, 0, 0]  # The role and the finish reason are no tokens.


def test_embeddings_are_sent_in_batches(server):
    saved = serve(server, "--backend openai-embeddings --random-input-len 5 --random-batch-size 3 --num-prompts 7")
    assert (saved["completed"], saved["total_input_sequences"]) == (3, 7) and saved["mean_e2el_ms"] > 0


def test_documents_are_ranked_against_one_query(pretend):
    pretend.answer = lambda body: (200, json.dumps({"results": body["documents"], "usage": {"total_tokens": 9}}))
    line = "--backend vllm-rerank --dataset-name random-rerank --random-input-len 10 --random-batch-size 2"
    first, second = sent(pretend, f"{line} --num-prompts 3")
    assert first["query"] == second["query"] and [len(text.split()) for text in first["documents"]] == [4, 4]


def test_only_a_named_dataset_has_vllms_defaults(pretend):
    plain = sent(pretend, "")
    assert (len(plain), len(plain[0]["prompt"]), plain[0]["temperature"], plain[0]["ignore_eos"]) == (32, 128, 0, True)
    [named] = sent(pretend, "--dataset-name random --num-prompts 1")
    assert (len(named["prompt"]), named["max_tokens"], named["ignore_eos"]) == (1024, 128, True)
    assert "temperature" not in named


def test_what_a_line_asks_for_reaches_every_request(pretend):
    line = """--num-prompts 3 --top-k 4 --temperature 0.5 --logprobs 2 --extra-body '{"top_k": 5, "priority": 1}'
        --lora-modules a b --lora-assignment round-robin --header X-Team=red --request-id-prefix run-
        --endpoint /openai/completions --random-input-len 9 --random-range-ratio '{"input": 0, "output": 0.9}'"""
    calls = sent(pretend, line)
    assert [call["model"] for call in calls] == ["a", "b", "a"]
    assert [call["headers"]["X-Request-Id"] for call in calls] == ["run-1", "run-2", "run-3"]
    assert len({call["max_tokens"] for call in calls}) == 3
    for call in calls:
        assert (call["top_k"], call["temperature"], call["logprobs"], call["priority"]) == (5, 0.5, 2, 1)
        assert (call["path"], call["headers"]["X-Team"], len(call["prompt"])) == ("/openai/completions", "red", 9)


def test_warm_ups_and_probes_are_not_counted_and_leave_no_prefix(pretend):
    saved = serve(pretend, "--num-prompts 1 --num-warmups 2 --probe-request-rate 1000 --ready-check-timeout-sec 5")
    *warm_ups, timed = [call["prompt"] for call in pretend.calls if call["max_tokens"] == 128]
    assert [(len(prompt), prompt[0] == timed[0]) for prompt in warm_ups] == [(128, False)] * 2
    assert saved["completed"] == 1 and saved["probe_completed"] == sum(call["prompt"] == "Hi" for call in pretend.calls)


def test_a_speculating_servers_acceptance_is_that_of_the_run(pretend):
    counts = {"drafts": 10, "draft_tokens": 40, "accepted_tokens": 30}
    pretend.metrics = lambda: "".join(
        f'vllm:spec_decode_num_{name}_total{{engine="0"}} {7 + each * len(pretend.calls)}\n'
        for name, each in counts.items()
    )
    saved = serve(pretend, "--num-prompts 2")
    assert [saved[f"spec_decode_{name}"] for name in ("num_drafts", "acceptance_rate", "acceptance_length")] == [
        20,
        75,
        4,
    ]


@pytest.mark.parametrize("variable", bench_values.KEY_VARIABLES)
def test_a_key_comes_from_the_environment(variable, monkeypatch):
    monkeypatch.setenv(variable, "right-key\n")
    with pretending("right-key") as pretend:
        assert serve(pretend, "--num-prompts 1")["completed"] == 1


@pytest.mark.parametrize("line", ["--api-key wrong-secret", "--header 'Authorization=Bearer wrong-secret'"])
def test_a_key_that_a_server_quotes_is_neither_printed_nor_saved(line, capsys):
    with pretending("right-key") as pretend:
        assert main(["bench", "serve", f"--base-url={pretend.url}", *shlex.split(line)]) == 1
        saved = serve(pretend, f"{line} --model m --num-prompts 1 --output-json report.json", 1)
    assert saved["errors"][0].startswith("HTTP 401")
    assert "secret" not in f"{saved}{capsys.readouterr()}{Path('report.json').read_text()}"


@pytest.mark.parametrize(
    "text", [events([1]), events({"choices": [1]}), events({"usage": {"a": 1}}), "<html>", events()]
)
def test_a_reply_of_another_shape_fails_its_request_alone(pretend, text):
    pretend.answer = lambda body: (200, text) if len(pretend.calls) == 2 else answer(body)
    saved = serve(pretend, "--num-prompts 2 --max-concurrency 1", 1)
    assert (saved["completed"], saved["failed"]) == (1, 1)


def test_a_request_that_a_new_connection_drops_fails_and_is_not_sent_again(pretend):
    pretend.answer = lambda body: None if len(pretend.calls) == 2 else answer(body)
    saved = serve(pretend, "--num-prompts 3 --max-concurrency 1", 1)
    assert (saved["errors"], len(pretend.calls)) == (["Server disconnected", "", ""], 4)


def test_results_are_appended_to_a_file_that_vllm_began(pretend):
    Path("all.json").write_text('{"completed": 9}')
    for count in "1", "2":
        flags = "--append-result", "--result-filename=all.json", "--num-prompts", count
        assert main(["bench", "serve", f"--base-url={pretend.url}", *flags]) == 0
    assert [json.loads(line)["completed"] for line in Path("all.json").read_text().splitlines()] == [9, 1, 2]


def test_custom_prompts_get_the_template_and_are_drawn_again_if_too_few(pretend, tiny_model):
    write_lines("data.jsonl", {"prompt": "a", "output_tokens": 3}, {"prompt": "b", "output_tokens": 4})
    line = f"--model {tiny_model} --dataset-name custom --dataset-path data.jsonl --disable-shuffle --num-prompts 5"
    calls = sent(pretend, line)
    assert (len(calls), calls[0]["max_tokens"], calls[0].get("ignore_eos")) == (5, 256, None)
    assert calls[0]["prompt"] == "<|start|>user\na<|end|>\n<|start|>assistant\n"
    calls = sent(pretend, f"{line} --skip-chat-template --no-oversample --custom-output-len -1 --ignore-eos")
    assert [(call["prompt"], call["max_tokens"], call["ignore_eos"]) for call in calls] == [("a", 3, 1), ("b", 4, 1)]
    assert sent(pretend, f"{line} --backend openai-chat")[0]["messages"] == [{"role": "user", "content": "a"}]


def test_sharegpt_is_measured_with_the_tokenizer_and_pruned_as_in_vllm(pretend, tiny_model):
    exchanges = [("the quick brown fox jumps", "zzzzzz"), ("z", "too short a prompt"), ("z" * 1025, "too long")]
    entries = [{"conversations": [{"value": prompt}, {"value": reply}]} for prompt, reply in exchanges]
    Path("data.json").write_text(json.dumps([*entries, {"conversations": []}]))
    calls = sent(pretend, f"--tokenizer {tiny_model} --dataset-name sharegpt --dataset-path data.json --no-oversample")
    assert [(call["prompt"], call["max_tokens"]) for call in calls] == [("the quick brown fox jumps", 6)]


def test_the_other_files_give_their_prompts_or_lengths(pretend):
    write_lines("spec.jsonl", {"turns": ["a", "b"], "category": "x"}, {"turns": ["c"], "category": "y"})
    write_lines("qualitative.jsonl", {"messages": [{"content": "d"}], "category": "x"})
    Path("burst.csv").write_text("Model,Request tokens,Response tokens\nGPT-4,5,2\nGPT-4,9,0\nChatGPT,7,7\n")
    common = "--skip-chat-template --no-oversample --dataset-name"
    [spec] = sent(pretend, f"{common} spec_bench --dataset-path spec.jsonl --spec-bench-category y")
    [speed] = sent(pretend, f"{common} speed_bench --dataset-path . --speed-bench-output-len 2")
    [burst] = sent(pretend, f"{common} burstgpt --dataset-path burst.csv")
    assert (spec["prompt"], speed["prompt"], len(burst["prompt"]), burst["max_tokens"]) == ("c", "d", 5, 2)


def test_a_trace_and_repeated_prefixes_share_what_they_should(pretend):
    lengths = {"input_length": 7, "output_length": 2}
    write_lines("trace.jsonl", *({"timestamp": 1e9 + n, "hash_ids": [0, n], **lengths} for n in (1, 2)))
    line = "--dataset-path trace.jsonl --timed-trace-chunk-hash-size 4 --timed-trace-sec-multiplier 0.001"
    first, second = (call["prompt"] for call in sent(pretend, f"--dataset-name timed_trace {line}"))
    assert len(first) == 7 and first[:4] == second[:4] and first[4:] != second[4:]
    line = "--prefix-repetition-prefix-len 5 --prefix-repetition-suffix-len 3 --prefix-repetition-num-prefixes 2"
    prompts = [
        tuple(call["prompt"]) for call in sent(pretend, f"--dataset-name prefix_repetition {line} --num-prompts 6")
    ]
    assert (len({prompt[:5] for prompt in prompts}), len(set(prompts)), len(prompts[0])) == (2, 6, 8)


def test_random_pictures_have_the_sizes_asked_for(pretend):
    line = """--backend openai-chat --dataset-name random-mm --random-mm-base-items-per-request 3 --num-prompts 1
        --random-mm-limit-mm-per-prompt '{"image": 2, "video": 0}' --random-mm-bucket-config '{(16, 24, 1): 1.0}'"""
    [call] = sent(pretend, line)
    text, *pictures = call["messages"][0]["content"]
    files = [io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])) for part in pictures]
    assert len(text["text"].split()) == 1024 and [Image.open(file).size for file in files] == [(24, 16)] * 2


def test_each_random_word_is_one_token():
    tokenizer = Tokenizer(ModelFiles.find(REAL_MODEL))
    assert len(tokenizer.encode(as_words(range(len(WORDS))), add_special_tokens=False)) == len(WORDS)


@pytest.mark.parametrize(("burstiness", "variation"), [(0.25, 2), (1, 1), (float("inf"), 0)])
def test_arrivals_keep_their_rate_and_vary_with_burstiness(burstiness, variation):
    times = arrival_times([50] * 5000, burstiness=burstiness)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[-1] == pytest.approx(100) and pstdev(gaps) / fmean(gaps) == pytest.approx(variation, abs=0.15)


def test_a_ramp_a_trace_and_a_conversation_set_their_own_times():
    def arrivals(jobs, **flags):
        return Pace.of(Given({"burstiness": float("inf"), **flags}), jobs).arrivals

    ramp, jobs = {"ramp_up_start_rps": 1, "ramp_up_end_rps": 4}, [Job("a", 1)] * 3
    assert arrivals(jobs, ramp_up_strategy="exponential", **ramp) == pytest.approx([1, 1.5, 1.75])
    assert arrivals(jobs, ramp_up_strategy="linear", **ramp) == pytest.approx([1, 1.4, 1.65])
    assert arrivals([Job("a", 1, ("b",))] * 2, request_rate=4) == pytest.approx([0.5, 1])
    trace = [Job("a", 1, recorded_at=seconds) for seconds in (70, 72)]
    assert (arrivals(trace), arrivals(trace, self_timed=False)) == ([0, 2], None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dataset-name hf --dataset-path a/b", "pass --dataset-name custom"),
        ("--backend vllm-pooling", "pass --backend openai-embeddings"),
        ("--profile", "Start the server with --profile-dir"),
        ("--backend openai --endpoint /v1/chat/completions", "needs --backend openai-chat"),
        ("--dataset-name random --dataset-path data.jsonl", "reads no file"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-name sharegpt --dataset-path data.jsonl", "no usable request"),
        ("--dataset-name timed_trace --dataset-path data.jsonl", "line 1: expected a timestamp"),
        ("--dataset-path data.jsonl", "need --backend openai-chat"),
        ("--ramp-up-strategy linear", "needs --ramp-up-start-rps"),
        ("--num-prompts 0", "at least 1"),
        ("--percentile-metrics ttft,tpto", "Did you mean tpot?"),
        ("--result-dir data.jsonl/log", "cannot be written"),
        ("--base-url me:secret@127.0.0.1", "not a server's address"),
        ("--header secret", "NAME=VALUE"),
    ],
)
def test_a_mistake_is_refused_with_advice_before_any_request(pretend, line, message, capsys):
    write_lines("data.jsonl", {"messages": [{"role": "user", "content": "a"}]})
    try:
        assert main(["bench", "serve", f"--base-url={pretend.url}", *line.split()]) == 1
    except SystemExit as error:
        assert error.code == 2
    printed = capsys.readouterr().err
    assert message in printed and "secret" not in printed and not pretend.calls
