"""Faults to inject, kept as files in a folder that only jaxserve.bench.chaos.faulty_core reads.

An ordinary server never imports that module, so no request can switch a fault on.
"""

import os
import uuid
from pathlib import Path
from typing import Literal

import msgspec

from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE

FOLDER_VARIABLE = "JAXSERVE_FAULT_DIR"

type Action = Literal[
    "kill",
    "kill_in_a_copy",
    "flipped_byte",
    "full_store",
    "segfault",
    "hang",
    "slow",
    "step_error",
    "device_error",
    "out_of_memory",
    "nan",
    "scheduler_error",
    "add_error",
    "no_device",
    "kernel_check",
    "hang_at_start",
]


STORE_ACTIONS: tuple[Action, ...] = "kill_in_a_copy", "flipped_byte", "full_store"


class Fault(msgspec.Struct, frozen=True):
    action: Action
    prompt: list[int] = []
    """Strike only where a sequence starts with these tokens."""
    after_tokens: int = 0
    """And only once that sequence has generated this many."""
    after_prompt_tokens: int = 0
    """And has had this many of its prompt computed."""
    step_tokens: int = 0
    """And only in a step of at least this many tokens."""
    with_drafts: bool = False
    """And only if that sequence has drafts in the step."""
    once: bool = True
    seconds: float = 0.0
    """How long a slow step takes."""


class FaultFolder:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)

    @property
    def environment(self) -> dict[str, str]:
        """What an engine's process needs, for its cores to obey this folder."""
        return {CORE_MODULE_VARIABLE: "jaxserve.bench.chaos.faulty_main", FOLDER_VARIABLE: str(self._folder)}

    def add(self, fault: Fault) -> Path:
        """Returns the fault's file, which disappears when a fault that happens once has happened."""
        draft = self._folder / uuid.uuid4().hex
        draft.write_bytes(msgspec.json.encode(fault))
        return draft.rename(draft.with_suffix(".json"))

    def clear(self) -> None:
        for path in self._folder.glob("*.json"):
            path.unlink(missing_ok=True)

    def read(self) -> dict[Path, Fault]:
        faults = {}
        for name in os.listdir(self._folder):
            if name.endswith(".json"):
                try:
                    faults[self._folder / name] = msgspec.json.decode((self._folder / name).read_bytes(), type=Fault)
                except FileNotFoundError:
                    continue
        return faults
