"""The tiled recurrences against their definitions, taken one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.cpu_kernels.library import open_library
from jaxserve.cpu_kernels.recurrence import NativeRecurrence
from jaxserve.cpu_kernels.targets import runnable_targets
from jaxserve.models.backend import CPU, GPU
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.recurrence.tiles import Tokens
from jaxserve.runtime.startup.cpu_checks import example_batches

TOKENS, SLOTS, KEY_HEADS, HEADS, SIZE, WIDTH = 320, 70, 2, 6, 4, 4
SKIPS = np.linspace(-1, 2, HEADS, dtype=np.float32)
# Each sequence's tokens in the step, and those before them.
STEPS = {
    "decodes": [(1, past % 5) for past in range(67)],
    "mixed": [(1, 0), (1, 7), (130, 0), (1, 2), (2, 1), (64, 9), (3, 0), *[(5, 4)] * 6],
    "the most whole tiles": [(TOKENS, 3)],
    "the most long tiles": [(9, 2)] * (TOKENS // 9),
    "every slot": [(1 + past % 3, past % 5) for past in range(SLOTS)],
    "edges of tiles": [(65, 1), (72, 0), (73, 2), (8, 0), (9, 0), (63, 5)],
}


def draw(rng, length):
    keys = rng.normal(size=(length, KEY_HEADS, SIZE))
    queries, values = rng.normal(size=(length, KEY_HEADS, SIZE)), rng.normal(size=(length, HEADS, SIZE))
    log_decays, strengths = -np.exp(rng.normal(-2, 2, (length, HEADS))), rng.random((length, HEADS))
    return [queries, keys / np.linalg.norm(keys, axis=-1, keepdims=True), values, log_decays, strengths]


def one_at_a_time(tokens, rule):
    state, outputs, states = np.zeros((HEADS, SIZE, SIZE)), [], []
    for query, key, value, log_decay, strength in zip(*tokens, strict=True):
        query, key = np.repeat([query, key], HEADS // KEY_HEADS, 1)
        state = state * np.exp(log_decay)[:, None, None]
        change = value if rule == "mamba" else value - np.einsum("hk,hkv->hv", key, state)
        state = state + np.einsum("h,hk,hv->hkv", strength, key, change)
        outputs.append(np.einsum("hk,hkv->hv", query, state) + (SKIPS[:, None] * value if rule == "mamba" else 0))
        states.append(state)
    return np.array(outputs), states


@jax.jit(static_argnames=("kernel", "rule"))
def run(batch, positions, tokens, taps, matrices, recent, kernel, rule):
    recurrence = kernel.for_step(batch, positions)
    skips = [SKIPS] if rule == "mamba" else []
    results = getattr(recurrence, rule)(Tokens(*tokens), *skips, matrices, 1)
    return *results, *recurrence.convolve(tokens[2][:, 0], taps, recent, 1)


each_rule = pytest.mark.parametrize("rule", ["delta_rule", "mamba"])


@each_rule
@pytest.mark.parametrize("kernel", [CPU.recurrence, GPU.recurrence], ids=["open loops", "fixed loops"])
@pytest.mark.parametrize("step", STEPS)
def test_a_ragged_step_carries_each_sequence_on_from_its_own_slot_whatever_the_rest_hold(step, kernel, rule):
    rng, (counts, pasts) = np.random.default_rng(0), np.array(STEPS[step]).T
    slots, taps = rng.permutation(SLOTS)[: len(counts)], rng.normal(size=(WIDTH, SIZE))
    matrices, recent = np.full((2, SLOTS, HEADS, SIZE, SIZE), np.nan), np.full((2, SLOTS, WIDTH - 1, SIZE), np.nan)
    final_matrices, final_recent, inputs, outputs, convolved = matrices.copy(), recent.copy(), [], [], []
    for slot, count, past in zip(slots, counts, pasts, strict=True):
        tokens = draw(rng, past + count)
        (results, states), channels = one_at_a_time(tokens, rule), tokens[2][:, 0]
        matrices[1, slot], final_matrices[1, slot] = states[past - 1] if past else np.nan, states[-1]
        for position, row in enumerate(channels):
            for ring in (recent, final_recent)[int(position >= past) :]:
                ring[1, slot, position % (WIDTH - 1)] = row
        padded = np.pad(channels, ((WIDTH - 1, 0), (0, 0)))
        convolved += [(padded[position : position + WIDTH] * taps).sum(0) for position in range(past, past + count)]
        inputs.append([part[past:] for part in tokens])
        outputs.append(results[past:])

    def padded_to(size, array, filler=0):
        return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), filler)])

    batch = RaggedBatch(
        query_starts=padded_to(SLOTS + 1, np.cumsum([0, *counts]), counts.sum()),
        context_lengths=padded_to(SLOTS, counts + pasts),
        slots=padded_to(SLOTS, slots),
        page_table=jnp.zeros((SLOTS, 1), jnp.int32),
        num_sequences=len(counts),
        num_decodes=np.argmax([*(counts != 1), True]),
    )
    positions = padded_to(TOKENS, np.concatenate([past + np.arange(count) for count, past in STEPS[step]]))
    tokens = [padded_to(TOKENS, np.concatenate(parts), np.nan) for parts in zip(*inputs, strict=True)]
    got = run(batch, positions, tokens, taps, matrices, recent, kernel, rule)
    np.testing.assert_allclose(got[0], padded_to(TOKENS, np.concatenate(outputs)), atol=1e-4)
    np.testing.assert_allclose(got[1], final_matrices, atol=1e-4)
    np.testing.assert_allclose(got[2][: counts.sum()], convolved, atol=1e-4)
    np.testing.assert_allclose(got[3], final_recent, atol=1e-4)


@each_rule
def test_the_cpus_kernel_has_the_same_bits_wherever_a_sequence_is_cut(rule):
    kernel = NativeRecurrence(library=open_library(runnable_targets()[0]))
    rng = np.random.default_rng(0)
    tokens, taps = draw(rng, 200), rng.normal(size=(WIDTH, SIZE))

    def in_chunks(chunks):
        matrices, recent = np.full((2, 1, HEADS, SIZE, SIZE), np.nan), np.full((2, 1, WIDTH - 1, SIZE), np.nan)
        outputs, convolved = [], []
        for count, (batch, positions, _) in zip(chunks, example_batches([[n] for n in chunks], 16), strict=True):
            own = [part[positions] for part in tokens]
            output, matrices, mixed, recent = run(batch, positions, own, taps, matrices, recent, kernel, rule)
            outputs.append(np.asarray(output)[:count])
            convolved.append(np.asarray(mixed)[:count])
        return np.concatenate(outputs), np.concatenate(convolved), matrices[1], recent[1]

    whole = in_chunks([200])
    np.testing.assert_allclose(whole[0], one_at_a_time(tokens, rule)[0], atol=1e-4)
    for cut, uncut in zip(in_chunks([1, 2, 70, 1, 1, 63, 5, 56, 1]), whole, strict=True):
        np.testing.assert_array_equal(cut, uncut)
