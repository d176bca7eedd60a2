"""The device's half of drafting: which tokens a plan's drafts are. The host has already said how many.

A new method is a subclass of `Proposer`, and a line in `METHODS` of config/speculation.py.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from pkgutil import resolve_name

from jaxserve.config import EngineArgs
from jaxserve.config.speculation import METHODS
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import Flops
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.plan import Forward, Plan
from jaxserve.runtime.startup import sizing
from jaxserve.runtime.startup.blueprint import Blueprint

_HIGHEST_COST = 0.25
"""A larger draft model counts as this share of the model. It was asked for, and would otherwise never draft."""


class TargetRunner:
    """Runs the served model alone. Any drafts are the host's own guesses."""

    def __init__(self, target: Runner) -> None:
        self.target = target

    def forward(self, plan: Plan) -> Forward:
        return Forward(self.target.forward(plan), plan.drafts)

    def reset(self) -> None:
        self.target.reset()

    def release(self) -> None:
        self.target.release()


class Proposer(TargetRunner, ABC):
    """Runs a drafting model beside the served one. Start-up asks the static methods what to load and compile."""

    def __init__(self, target: Runner, draft: Runner, shapes: Shapes, vocab_size: int) -> None:
        """`shapes` and `vocab_size` are the target's."""
        super().__init__(target)
        self.draft = draft
        self.shapes = shapes
        self.vocab_size = vocab_size

    @staticmethod
    def draft_blueprint(target: Blueprint, files: ModelFiles | None) -> Blueprint | None:
        """The drafting model. `files` are those that an earlier core found for it."""
        return target.draft

    @staticmethod
    def target_shapes(shapes: Shapes, draft: Decoder) -> Shapes:
        """With what the drafting model needs of the target and of the scheduler."""
        return sizing.making_room_for(draft, shapes, is_mtp_head=False)

    @staticmethod
    def draft_shapes(target_shapes: Shapes) -> Shapes:
        return sizing.for_the_draft(target_shapes)

    @abstractmethod
    def forward(self, plan: Plan) -> Forward:
        """Put the drafts that `plan.draft_counts` asks for into `target.recent`, and run the target. Never wait."""

    def reset(self) -> None:
        super().reset()
        self.draft.reset()

    def release(self) -> None:
        self.draft.release()
        super().release()


def with_draft_cost(shapes: Shapes, target: Decoder, draft: Decoder) -> Shapes:
    """Tell the scheduler what a drafted token costs."""
    assert shapes.limits.speculation
    ours = Flops.of(draft)
    theirs = Flops.of(target)
    cost = (ours.flops_per_token + ours.flops_per_row) / (theirs.flops_per_token + theirs.flops_per_row)
    settings = replace(shapes.limits.speculation, cost=min(cost, _HIGHEST_COST))
    return replace(shapes, limits=replace(shapes.limits, speculation=settings))


def proposer_for(args: EngineArgs) -> type[Proposer] | None:
    name = args.speculative_config and METHODS[args.speculative_config["method"]].proposer
    return resolve_name(name) if name else None
