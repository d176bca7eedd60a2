"""A model of the device, in which a token's key is the whole text that led up to it."""

import os
from types import SimpleNamespace

from msgspec.structs import replace

from jaxserve.protocol.messages import TokenScores
from jaxserve.runtime.cache.page_store import EntrySizes, PageStore
from jaxserve.runtime.scheduling.plan import NO_SCORES, ON_DEVICE, SAMPLE, StepResult

NAN = -9
"""A text that holds this token has met NaN."""


def next_token(text, key):
    """Often the token before last, so that some drafts are kept."""
    noise = hash((*text, key))
    return text[-2] if len(text) > 1 and noise % 3 else noise % 7


def drafted_token(text, key):
    return next_token(text, key) if hash((key, *text)) % 4 else 1


class PaperDevice:
    """Runs plans as a `Runner` does, and fails if a sequence would read a key or a state that is not its own."""

    position_offset = 0

    def __init__(self, limits, *, windows, is_recurrent, is_draft=False):
        self.limits = limits
        self.windows = windows
        self.is_draft = is_draft
        self.cache = SimpleNamespace(recurrent=is_recurrent)
        self.recent = SimpleNamespace(tokens={}, rejected={})
        self.ring_size = limits.speculation.ring_size if limits.speculation else 1
        self.num_computed = 0
        self.memory, self.table, self.states, self.snapshots = {}, {}, {}, {}
        self.adapters, self.loaded = {}, {}

    def forward(self, plan):
        self.prepare(plan)
        return self.compute(plan)

    def prepare(self, plan):
        self.adapters |= plan.adapters
        for slot, snapshot in plan.rollbacks:
            if slot not in plan.unsettled or self.recent.rejected[slot]:
                self.states[slot] = self.snapshots[snapshot]
        for load in plan.loads:
            self.loaded[load.slot] = load
            self.table[load.slot] = [dict(enumerate(pages)) for pages in load.cached_pages]
            if load.snapshot is not None:
                self.states[load.slot] = self.snapshots.get(load.snapshot)
        self.snapshots |= {snapshot: self.states.get(slot) for slot, snapshot in plan.backups}

    def compute(self, plan):
        assert len(plan.token_ids) <= self.limits.token_buckets.sizes[-1]
        assert len(plan.row_tokens) <= self.limits.row_buckets.sizes[-1]
        assert len(set(plan.slots)) == len(plan.slots)
        self.num_computed += len(plan.token_ids)
        texts, written, first = {}, set(), 0
        for slot, count, length in zip(plan.slots, plan.token_counts, plan.context_lengths, strict=True):
            load = self.loaded[slot]
            assert self.is_draft or self.adapters.get(load.adapter_slot) == load.sampling.adapter
            planned = list(enumerate(range(length - count, length), first))
            first += count
            for table, pages in zip(self.table[slot], plan.token_pages, strict=True):
                table.update({position // self.limits.page_size: pages[index] for index, position in planned})
            shift = self.recent.rejected[slot] if slot in plan.unsettled else 0
            replayed = plan.unsettled.get(slot, 0)
            assert slot not in plan.unsettled or count < self.ring_size
            for index, position in planned[shift if shift and replayed else replayed :]:
                texts[index] = slot, self._write(slot, position - shift, plan.token_ids[index], written)
        self.snapshots |= {snapshot: self.states.get(slot) for slot, snapshot in plan.saves}

        def sample(masks):
            result = self._sample(plan, [texts[index] for index in plan.row_tokens])
            spoilt = {slot for slot, text in texts.values() if NAN in text}
            result = replace(result, broken=frozenset(map(plan.slots.index, spoilt)))
            return lambda: result

        return sample

    def _write(self, slot, position, token, written):
        if token == ON_DEVICE:
            token = self.recent.tokens[slot, position % self.ring_size]
        text = self.states[slot] = (*self._read(slot, position), token)
        for index, table in enumerate(self.table[slot]):
            place = self._place(table, position)
            assert place not in written
            written.add(place)
            self.memory[place] = index, text
        return text

    def _sample(self, plan, rows):
        choose = drafted_token if self.is_draft else next_token
        tokens, scores, rejected = [], {}, {}
        for row, ((slot, text), target) in enumerate(zip(rows, plan.row_targets, strict=True)):
            if target == SAMPLE:
                if slot not in rejected:
                    rejected[slot] = 0
                elif rejected[slot] or text[-1] != tokens[-1]:
                    rejected[slot] += 1
                target = self.recent.tokens[slot, len(text) % self.ring_size] = choose(
                    text, self.loaded[slot].noise_key
                )
            tokens.append(target)
            if plan.row_alternatives[row] != NO_SCORES:
                scores[row] = TokenScores(0.0, hash((*text, target)), [], [])
        if rows and not self.is_draft:
            self.recent.rejected = rejected
        return StepResult(tokens=tokens, scores=scores)

    def _place(self, table, position):
        page, offset = divmod(position, self.limits.page_size)
        return table[page], offset

    def _read(self, slot, position):
        """The text before `position`, on which every table and the recurrent state must agree."""
        if not position:
            return ()
        seen = [
            self.memory[self._place(table, earlier)]
            for table, window in zip(self.table[slot], self.windows, strict=True)
            for earlier in range(max(position - window + 1, 0) if window else 0, position)
        ]
        if any(NAN in text for _, text in seen) or (self.cache.recurrent and NAN in self.states[slot]):
            return (NAN,) * position
        _, before = self.memory[self._place(self.table[slot][0], position - 1)]
        assert len(before) == position
        for index, (table, window) in enumerate(zip(self.table[slot], self.windows, strict=True)):
            for seen in range(max(position - window + 1, 0) if window else 0, position):
                key = self.memory[self._place(table, seen)]
                assert key == (index, before[: seen + 1]), "A page held another text's keys, or NaN."
        assert not self.cache.recurrent or self.states[slot] == before
        return before


class PaperCopier:
    """Copies to and from a real store, whose entries are numbers that stand for what the devices held."""

    def __init__(self, limits, *, entries, in_transit):
        sizes = EntrySizes(page=8, state=8 * bool(limits.num_snapshots))
        with open(os.memfd_create("store"), "rb") as file:
            budget = (entries + 2) * 4096 * (1 + bool(sizes.state))
            self.store = PageStore(file.fileno(), sizes, budget=budget, namespace=b"", num_devices=1)
        self.sections = [section for section in (self.store.pages, self.store.states) if section]
        for section in self.sections:
            section._most_in_transit = in_transit
        self._offsets = range(limits.page_size)
        self._contents = []

    def run(self, transfers, devices):
        pages, states = transfers
        if pages:

            def read_page(page):
                return [[device.memory.get((page, offset)) for offset in self._offsets] for device in devices]

            lost = [[(None, (NAN,))] * len(self._offsets)] * len(devices)
            for page, contents in self._move(self.store.pages, pages, read_page):
                for device, keys in zip(devices, contents or lost, strict=True):
                    device.memory |= {(page, offset): key for offset, key in enumerate(keys)}
        if states:

            def read_state(snapshot):
                return [device.snapshots.get(snapshot) for device in devices]

            for slot, contents in self._move(self.store.states, states, read_state):
                for device, state in zip(devices, contents or [(NAN,)] * len(devices), strict=True):
                    device.states[slot] = state

    def damage(self, number):
        for section in self.sections:
            shelf = section.shelf
            os.pwrite(shelf._descriptor, b"?", shelf.offset_of(number % shelf.capacity) + 7)

    def _move(self, section, moves, read):
        section.shelf.touch(moves.used)
        restored = []
        for copy in moves.restores:
            entry = bytearray(8)
            is_sound = section.shelf.read(copy.key, [entry])
            restored.append((copy.place, self._contents[int.from_bytes(entry, "little")] if is_sound else None))
        first = len(self._contents)
        self._contents += [read(copy.place) for copy in moves.saves]
        if moves.saves:
            section.save(moves.saves, lambda: [[n.to_bytes(8, "little")] for n in range(first, len(self._contents))])
            self.store.landed().result()
        return restored
