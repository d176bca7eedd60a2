"""A trainer and the engine in one process."""

import threading

import jax
import pytest
from flax import nnx

from jaxserve import LLM, EngineUnavailableError, InvalidRequestError, StartupError, training
from jaxserve.runtime.execution.runner import Runner
from tests.engines import TINY, greedy, random_prompts, stats_of, wait_until
from tests.reference import Reference
from tests.tiny_model import save_tiny_model

PROMPTS, PARAMS = random_prompts(40, 3), greedy(6, logprobs=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with other weights."""
    return save_tiny_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture
def llm(tiny_model, quick_cores, request):
    with LLM(tiny_model, in_process=True, **TINY | getattr(request, "param", {})) as llm:
        yield llm
        assert stats_of(llm).compiles_while_serving == 0


@pytest.mark.parametrize(
    "llm", [{}, {"tensor_parallel_size": 2, "enable_lora": True}, {"matmul_backend": "xla"}], indirect=True, ids=str
)
def test_new_weights_serve_with_no_stale_page_no_compile_and_no_trip_through_the_host(llm, trained):
    model = training.load_model(trained, dtype="float32", tensor_parallel_size=llm._front.args.tensor_parallel_size)
    llm.generate(PROMPTS, PARAMS)
    with jax.transfer_guard_device_to_host("disallow_explicit"), jax.transfer_guard_host_to_device("disallow_explicit"):
        llm.update_weights(state := nnx.state(model))
    for array in jax.tree.leaves(state):  # As a trainer's next step would, by donating them.
        array.delete()
    for output in llm.generate(PROMPTS, PARAMS):
        assert output.num_cached_tokens == 0
        Reference(trained).assert_greedy(output)


def test_a_running_sequence_ends_on_the_weights_that_it_began_with(llm, trained, tiny_reference):
    model, outputs = training.load_model(trained, dtype="float32"), []
    streamer = threading.Thread(target=lambda: outputs.extend(llm.generate([PROMPTS[1]], greedy(450))))
    streamer.start()
    wait_until(lambda: stats_of(llm).generation_tokens > 3)
    llm.update_weights(model)
    streamer.join()
    tiny_reference.assert_greedy(*outputs)
    Reference(trained).assert_greedy(*llm.generate(PROMPTS[:1], PARAMS))


def test_a_sleeping_sequence_keeps_its_tokens_and_goes_on_with_the_new_weights(llm, trained, tiny_reference):
    model, outputs, prompt = training.load_model(trained, dtype="float32"), [], PROMPTS[1]
    streamer = threading.Thread(target=lambda: outputs.extend(llm.generate([prompt], greedy(450))))
    streamer.start()
    wait_until(lambda: stats_of(llm).generation_tokens > 3)
    llm.sleep()
    before = stats_of(llm).generation_tokens
    llm.update_weights(model)
    assert stats_of(llm).generation_tokens == before < 450
    llm.wake_up()
    streamer.join()
    tokens = outputs[0].outputs[0].token_ids
    old, new = (
        r.logprobs(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1) for r in (tiny_reference, Reference(trained))
    )
    assert tokens == [*old[:before], *new[before:]] != [*old]


def test_sleep_frees_the_pool_and_refuses_requests_until_wake_up(llm, tiny_reference):
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    llm.generate(PROMPTS, PARAMS)
    awake = held()
    llm.sleep()
    llm.sleep()
    assert awake - held() >= llm._front.info.pool_bytes
    with pytest.raises(EngineUnavailableError, match="wake_up"):
        llm.generate(PROMPTS, PARAMS)
    llm.wake_up()
    llm.wake_up()
    tiny_reference.assert_greedy(llm.generate(PROMPTS, PARAMS)[0])


def test_a_state_that_does_not_fit_changes_nothing(llm, tiny_model, tiny_reference):
    state = nnx.to_pure_dict(nnx.state(training.load_model(tiny_model, dtype="float32")))
    for faulty, problem in [
        (None, "nnx.state"),
        ({key: value for key, value in state.items() if key != "final_norm"}, "lacks weights, such as final_norm"),
        (state | {"extra": jax.numpy.zeros(1)}, "this model lacks, such as extra"),
        (jax.tree.map(lambda array: array[..., 1:], state), "another shape"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            llm.update_weights(faulty)
    tiny_reference.assert_greedy(llm.generate(PROMPTS, PARAMS)[0])


def test_new_weights_outlive_a_failed_step_and_a_fatal_fault_is_an_error(llm, trained, monkeypatch):
    errors, forward = [IndexError("injected")], Runner.forward

    def failing(self, plan):
        if errors:
            raise errors.pop()
        return forward(self, plan)

    monkeypatch.setattr(Runner, "forward", failing)
    llm.update_weights(model := training.load_model(trained, dtype="float32"))
    Reference(trained).assert_greedy(llm.generate(PROMPTS, PARAMS)[0])
    assert +stats_of(llm).restarts == {"step_error": 1}
    errors.append(RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS (injected)"))
    for call in lambda: llm.generate(PROMPTS, PARAMS), lambda: llm.update_weights(model), llm.sleep:
        with pytest.raises(EngineUnavailableError, match="cannot be replaced"):
            call()


def test_these_need_one_core_in_this_process(tiny_llm, tiny_model):
    for call in tiny_llm.sleep, tiny_llm.wake_up, lambda: tiny_llm.update_weights({}):
        with pytest.raises(InvalidRequestError, match="in_process=True"):
            call()
    with pytest.raises(StartupError, match="data_parallel_size"):
        LLM(tiny_model, in_process=True, data_parallel_size=2)
