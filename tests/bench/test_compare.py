import json
import urllib.request

import pytest

from jaxserve.bench.compare.parting import compare
from jaxserve.bench.compare.replies import Reply, Token, read_reply
from jaxserve.cli import main
from tests.bench.pretend_server import pretending


def reply(*steps, **about):
    """Each step gives its alternatives, the chosen one first."""
    tokens = [Token(text=next(iter(step)), logprob=next(iter(step.values())), alternatives=step) for step in steps]
    return Reply(tokens=tokens, **about)


A, B, CLOSE = {"a": -0.1, "b": -3}, {"b": -0.1, "a": -3}, {"a": -1.0, "b": -1.1, "c": -4}


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        (reply(A, B), reply(A, B), "same"),
        (reply(A, B), reply({"a": -0.9}, B), "differs"),
        (reply(A, A), reply(A, B), "differs"),
        (reply(A, CLOSE, A), reply(A, {"b": -1.0, "a": -1.05}, B), "near-tie"),
        (reply(A, CLOSE), reply(A, B), "differs"),
        (reply(A, CLOSE), reply(A, {"z": -1.0, "a": -1.05}), "differs"),
        (reply(A, CLOSE), reply(A, {"": -1.0, "a": -1.05}), "near-tie"),
        (reply(A, B), reply(A), "differs"),
        (reply(A, {"bytes:\\xe2": -1}), reply(A, {"\ufffd": -1}), "same"),
        (reply(A, {"bytes:\\xe2": -1}, B), reply(A, B, unlisted=1), "same"),
        (reply(A, prompt_tokens=5), reply(A, prompt_tokens=6), "prompt differs"),
        (reply(A, prompt_ids=[1, 2]), reply(A, prompt_ids=[1, 3]), "prompt differs"),
        (reply(A), Reply(status=400, error="no"), "failed"),
        (Reply(status=401, error="no"), Reply(status=401, error="no"), "failed"),
        (Reply(status=400, error="no"), Reply(status=400, error="no"), "both refuse"),
    ],
)
def test_only_rounding_excuses_a_difference_whichever_server_is_first(first, second, outcome):
    assert compare(first, second, 0.5).outcome == compare(second, first, 0.5).outcome == outcome


def test_both_forms_of_logprobs_read_alike():
    listed = {"tokens": ["a"], "token_logprobs": [-0.1], "top_logprobs": [A]}
    tops = [{"token": token, "logprob": logprob} for token, logprob in A.items()]
    entries = {"content": [{"id": 7, **tops[0], "top_logprobs": tops}]}
    first = read_reply({"choices": [{"logprobs": listed, "token_ids": [7]}]})
    assert first == read_reply({"choices": [{"logprobs": entries}]})
    assert first.tokens == [Token(text="a", logprob=-0.1, alternatives=A, id=7)]


def run(tmp_path, *arguments, status):
    flags = "--output-len=6", f"--output-json={tmp_path}/report.json"
    assert main(["bench", "compare", *arguments, *flags]) == status
    return json.loads((tmp_path / "report.json").read_text())


def test_a_server_is_the_same_as_itself(server, tmp_path, capsys):
    report = run(tmp_path, server.url, f"{server.url}/v1", status=0)
    assert [row["finding"]["outcome"] for row in report["rows"]] == ["same"] * 22 + ["both refuse"] * 2  # Too long.
    assert report["largest_gap"] < 1e-4 and "unchanged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda body: body | {"prompt": body["prompt"] + " "}, "read prompts differently"),
        (lambda body: body | {"logit_bias": {"77": 100}}, "differ by more than rounding"),
        (lambda body: body | {"logprobs": None}, "not complete"),
    ],
)
def test_a_changed_server_is_told_apart_and_its_key_is_its_own(server, tmp_path, change, verdict):
    def relay(body):
        data, headers = json.dumps(change(body) | {"model": "tiny"}).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/completions", data, headers)) as response:
            return 200, response.read().decode()

    with pretending("second-secret") as other:
        other.answer = relay
        flags = "--backend=openai", "--num-prompts=2", "--api-key=first-secret", "--api-key=second-secret"
        report = run(tmp_path, server.url, other.url, *flags, status=1)
    assert verdict in report["verdict"] and "secret" not in json.dumps(report)


def test_a_small_steady_drift_is_a_difference(tmp_path):
    def answering(logprob):
        logprobs = {"tokens": ["a"], "token_logprobs": [logprob], "top_logprobs": [{"a": logprob}]}
        return lambda _: (200, json.dumps({"choices": [{"logprobs": logprobs}]}))

    with pretending() as first, pretending() as second:
        first.answer, second.answer = answering(-1.0), answering(-1.2)
        assert run(tmp_path, first.url, second.url, status=1)["mean_gap"] == pytest.approx(0.2)
        run(tmp_path, first.url, second.url, "--tolerance=3", status=0)
