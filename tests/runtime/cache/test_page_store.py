"""The store by itself: what it gives back is what it was given, or nothing."""

import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.config import EngineArgs
from jaxserve.runtime.cache import page_store
from jaxserve.runtime.cache.page_store import EntrySizes, PageStore
from jaxserve.runtime.scheduling.plan import Copy
from jaxserve.runtime.startup import store_opening

ENTRY, GIB = 5000, 1 << 30


@pytest.fixture
def file():
    with open(os.memfd_create("store"), "rb") as file:
        yield file.fileno()


def open_store(file, *, entries=8, namespace=b"model"):
    return PageStore(file, EntrySizes(ENTRY, 0), budget=(entries + 1) * 8192, namespace=namespace, num_devices=1)


def key(number):
    return b"key %d" % number


def contents(number):
    return bytes([number % 251]) * ENTRY


def save(store, *numbers):
    store.pages.save([Copy(0, key(n)) for n in numbers], lambda: [[contents(n)[:9], contents(n)[9:]] for n in numbers])
    store.landed().result()


def read(store, number):
    parts = bytearray(1000), bytearray(ENTRY - 1000)
    return b"".join(parts) if store.pages.shelf.read(key(number), parts) else None


def held(store, count):
    return [number for number in range(count) if read(store, number) == contents(number)]


def test_another_core_finds_the_entries_whatever_its_budget_unless_it_has_another_model(file):
    save(open_store(file), 0, 1)
    assert held(open_store(file, entries=500), 3) == [0, 1]
    assert held(open_store(file, namespace=b"other"), 3) == []


def test_the_entry_that_was_used_longest_ago_goes_first_and_the_budget_holds(file):
    store = open_store(file)
    save(store, *range(8))
    store.pages.shelf.touch([key(0)])
    save(store, 8, 9)
    assert held(store, 10) == [0, *range(3, 10)]
    assert os.fstat(file).st_size == 9 * 8192


def test_a_large_store_that_is_half_full_has_lost_nothing(file):
    store = open_store(file, entries=2000)
    save(store, *range(1000))
    assert held(store, 1001) == list(range(1000))


@settings(max_examples=200)
@given(offset=st.integers(0, 300) | st.integers(0, 5 * 8192 - 1), mask=st.integers(1, 255))
def test_a_flipped_byte_anywhere_loses_one_entry_at_most_and_changes_none(offset, mask):
    with open(os.memfd_create("store"), "rb") as opened:
        file = opened.fileno()
        save(open_store(file, entries=4), 0, 1, 2, 3)
        os.pwrite(file, bytes([os.pread(file, 1, offset)[0] ^ mask]), offset)
        store = open_store(file)
        found = [read(store, number) for number in range(4)]
        assert all(entry in (None, contents(number)) for number, entry in enumerate(found))
        assert found.count(None) <= 1
        save(store, 4)
        assert read(store, 4) == contents(4)


def test_a_write_that_is_cut_short_leaves_neither_its_entry_nor_the_one_before(file, monkeypatch):
    store = open_store(file, entries=1)
    save(store, 0)

    def write_a_part(descriptor, parts, offset):
        os.pwrite(descriptor, parts[0], offset)
        raise OSError("no space")

    monkeypatch.setattr(os, "pwritev", write_a_part)
    save(store, 1)
    assert store.pages.holds([key(0), key(1)]) == [False, False]


def test_an_entry_on_its_way_counts_as_held_and_a_withdrawal_comes_after_it(file):
    store, may_land = open_store(file), threading.Event()
    room = store.pages.room
    store.pages.save([Copy(0, key(0))], lambda: may_land.wait() and [[contents(0)]])
    assert (store.pages.holds([key(0)]), store.pages.room, held(store, 1)) == ([True], room - 1, [])
    threading.Timer(0, may_land.set).start()
    store.pages.withdraw([key(0)])
    store.landed().result()
    assert (store.pages.holds([key(0)]), store.pages.room) == ([False], room)


def test_it_stops_growing_and_gives_memory_back_when_the_machine_runs_short(file, monkeypatch):
    monkeypatch.setattr(page_store, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(page_store, "host_memory", lambda: 10 * GIB)
    monkeypatch.setattr(page_store, "available_memory", lambda: 2 * GIB)
    store = open_store(file)
    save(store, 0, 1, 2, 3)
    committed = os.fstat(file).st_blocks * 512

    monkeypatch.setattr(page_store, "available_memory", lambda: GIB)
    save(store, 4)
    assert (held(store, 5), os.fstat(file).st_blocks * 512) == ([1, 2, 3, 4], committed)

    monkeypatch.setattr(page_store, "available_memory", lambda: GIB - 2 * 8192)
    store.make_way()
    store.landed().result()
    assert (held(store, 5), os.fstat(file).st_blocks * 512) == ([3, 4], committed - 2 * 8192)


@pytest.mark.parametrize(
    ("options", "available", "pools", "on_host", "expected"),
    [
        ({}, 500, 60, False, 120),
        ({}, 100, 60, False, 50),
        ({}, 20, 2, True, 4),
        ({}, 4, 2, True, 1),
        ({}, 1, 2, True, 0.125),
        ({}, 20, 0.01, True, 1),
        ({"swap_space": 3, "data_parallel_size": 2}, 1, 2, True, 6),
        ({"swap_space": 3, "nnodes": 2, "tensor_parallel_size": 2}, 1, 2, True, 1.5),
    ],
)
def test_the_budget_follows_the_pools_and_the_free_memory(options, available, pools, on_host, expected, monkeypatch):
    monkeypatch.setattr(store_opening, "available_memory", lambda: available * GIB)
    budget = store_opening.budget_for(EngineArgs("m", **options), pools=int(pools * GIB), are_pools_on_host=on_host)
    assert budget == expected * GIB
