"""Where layers lie in the pool, how much room a token takes there, and that layers which share an array never meet."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh

from jaxserve.cpu_kernels.attention import NativeAttention
from jaxserve.cpu_kernels.library import open_library
from jaxserve.cpu_kernels.targets import runnable_targets
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.caches import Addresses, CacheLayout
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.sharding import TENSOR, Layout
from jaxserve.pallas_kernels.attention.kernel import Placement
from jaxserve.runtime.startup.cpu_checks import example_batches
from jaxserve.runtime.startup.sizing import bytes_per_device


def layout_on(devices, **kernels):
    return Layout(mesh=AbstractMesh((devices,), (TENSOR,)), dtype=jnp.float32, backend=Backend.of(CPU, **kernels))


def heads(kv_heads, head_dim, window=None):
    return KeyValueSpec(num_heads=2 * kv_heads, num_kv_heads=kv_heads, head_dim=head_dim, window=window)


def test_layers_of_gemma_3_27b_share_pages_with_little_waste_and_no_two_have_one_place():
    caches = CacheLayout.of([heads(16, 128, 1024 if (layer + 1) % 6 else None) for layer in range(62)])
    [array] = caches.paged
    assert (array.entries, Counter(caches.windows)) == (10, {None: 1, 1024: 6})
    assert len(set(caches.places)) == 62
    assert [caches.windows[table] for table, _ in caches.places[:6]] == [1024] * 5 + [None]


@pytest.mark.parametrize(
    ("sliding_heads", "full_heads", "period", "layers", "storing", "devices", "most_waste"),
    [(16, 4, 6, 60, 60, 1, 0), (16, 4, 6, 60, 60, 8, 0), (8, 2, 6, 30, 30, 1, 0.2), (2, 2, 6, 42, 24, 1, 0.2)],
    ids=["31B", "31B on 8 devices", "26B-A4B", "E4B"],
)
def test_the_pages_of_gemma_4_leave_no_room_for_the_other_shape_or_for_layers_that_only_read(
    sliding_heads, full_heads, period, layers, storing, devices, most_waste
):
    sliding, full, layout = heads(sliding_heads, 256, 1024), heads(full_heads, 512), layout_on(devices)
    specs = [sliding if (layer + 1) % period else full for layer in range(layers)]
    sources = {layer: storing - (1 if specs[layer] == full else 2) for layer in range(storing, layers)}
    caches = CacheLayout.of(specs, layout, sources=sources)
    sizes = {"pages": 1, "page_size": 16, "dtype": jnp.bfloat16}
    page_bytes = bytes_per_device(caches.declare_pool(layout, **sizes))
    for spec in sliding, full:
        needed = bytes_per_device(spec.declare(layout, layers=specs[:storing].count(spec), **sizes))
        assert needed <= caches.windows.count(spec.window) * page_bytes <= needed * (1 + most_waste)
    assert all(caches.places[reader] == caches.places[writer] for reader, writer in sources.items())


@given(st.lists(st.tuples(st.sampled_from([64, 96, 128]), st.sampled_from([None, 8, 32])), min_size=1, max_size=40))
def test_layers_of_any_shapes_get_room_of_their_own_in_tables_of_their_windows(layers):
    specs, layout = [heads(1, size, window) for size, window in layers], layout_on(1)
    caches = CacheLayout.of(specs, layout)
    [pool] = caches.declare_pool(layout, pages=1, page_size=1, dtype=jnp.uint8)
    owners = np.zeros((len(caches.windows), pool.size), int)
    for spec, (table, depth) in zip(specs, caches.places, strict=True):
        assert caches.windows[table] == spec.window
        owners[table].reshape(-1, 2 * spec.head_dim)[depth] += 1
    assert owners.max() == 1


@pytest.mark.parametrize("kernel", ["xla", "native"])
def test_layers_of_two_shapes_write_one_array_in_place_and_other_layers_read_what_they_wrote(kernel):
    native = {"attention": NativeAttention(library=open_library(runnable_targets()[0]))} if kernel == "native" else {}
    layout, specs = layout_on(1, **native), [heads(1, 16), heads(2, 32), heads(1, 16), heads(1, 16)]
    caches = CacheLayout.of(specs, layout)
    [(batch, positions, pages)] = example_batches([[20]], 16)
    addresses = Addresses(batch, Placement(pages=pages[None], offsets=positions % 16), positions)
    rng, options = np.random.default_rng(0), {"scale": 0.3, "softcap": None, "sinks": None}
    inputs = [
        [rng.standard_normal((len(positions), n * spec.num_kv_heads, spec.head_dim), np.float32) for n in (2, 1, 1)]
        for spec in specs
    ]

    def write_then_read(pool, inputs):
        results = []
        for stores in True, False:
            for spec, place, own in zip(specs, caches.places, inputs, strict=True):
                attend = spec.for_step(layout, addresses, pool)
                queries, *new = (part + 0 * sum(map(jnp.sum, results)) for part in own)  # Layers run in turn.
                result, pool = attend(queries, *(new if stores else [None] * 2), pool, *jnp.array(place), **options)
                results.append(result[:20])
        return results, pool

    [pool] = caches.declare_pool(layout, pages=1024, page_size=16, dtype=jnp.float32)
    pool = jnp.full(pool.shape, jnp.nan)
    program = jax.jit(write_then_read, donate_argnums=0).lower(pool, inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < pool.nbytes / 4
    results, _ = program(pool, inputs)
    for result, spec, own in zip(results, 2 * specs, 2 * inputs, strict=True):
        expected, _ = spec.for_training(layout, 20)(*(part[:20] for part in own), None, 0, 0, **options)
        np.testing.assert_allclose(result, expected, atol=1e-5)
