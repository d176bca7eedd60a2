"""Real faults in the core of an embedder, whose successors have no weights to read."""

import shutil

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from jaxserve import LLM, RequestFailedError
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from tests.engines import random_prompts, stats_of
from tests.tiny_encoders import save_encoder

TEXTS = [f"text {number}" for number in range(30)]
ONE_BUCKET = {"max_model_len": 32, "max_num_batched_tokens": 32}
exhaustive = pytest.mark.exhaustive


@pytest.fixture(
    scope="module",
    params=[{"standby_core": False}, pytest.param({"tensor_parallel_size": 2}, marks=exhaustive)],
    ids=["alone", "two devices and a standby"],
)
def run(request, tmp_path_factory):
    """Embeds the texts around one more input, and checks them. Gives the restarts by cause, and that one's output."""
    folder, faults = tmp_path_factory.mktemp("model"), FaultFolder(tmp_path_factory.mktemp("faults"))
    save_encoder(folder)
    layers = [modules.Transformer(str(folder)), modules.Pooling(48, include_prompt=False), modules.Dense(48, 20)]
    SentenceTransformer(modules=layers).save(str(folder), create_model_card=False)

    def run(fault):
        before = stats.restarts.copy()
        faults.add(fault)
        outputs = llm.embed([*TEXTS[:10], fault.prompt, *TEXTS[10:]], instruction="so ")
        faults.clear()
        extra = outputs.pop(10)
        assert [output.outputs.embedding for output in outputs] == expected
        return stats.restarts - before, extra

    with pytest.MonkeyPatch.context() as patch:
        for name, value in faults.environment.items():
            patch.setenv(name, value)
        with LLM(folder, **ONE_BUCKET, **request.param) as llm:
            stats = stats_of(llm)
            expected = [output.outputs.embedding for output in llm.embed(TEXTS, instruction="so ")]
            (folder / "model.safetensors").unlink()
            shutil.rmtree(folder / "2_Dense")
            yield run
            assert stats.compiles_while_serving == 0


@pytest.mark.parametrize(("action", "cause"), [("kill", "killed"), ("out_of_memory", "out_of_memory")])
def test_a_fault_that_is_nobodys_changes_no_bit_of_any_embedding(run, action, cause):
    restarts, extra = run(Fault(action, prompt=[7, len(action)]))
    assert (restarts, extra.error) == ({cause: 1}, None)


@pytest.mark.parametrize("action", ["step_error", pytest.param("segfault", marks=exhaustive)])
def test_a_poisoned_input_fails_alone(run, action):
    [poison] = random_prompts(len(action))
    restarts, extra = run(Fault(action, prompt=poison, once=False))
    assert isinstance(extra.error, RequestFailedError) and restarts.total() <= 3
