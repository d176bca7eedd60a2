"""The models that a core runs: the one that it serves, and any that drafts for it."""

from typing import NamedTuple

import jax
from flax import nnx

from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import weights_of
from jaxserve.runtime.drafting.proposer import proposer_for, with_draft_cost
from jaxserve.runtime.execution.programs import Programs
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.execution.tower import TowerPrograms
from jaxserve.runtime.execution.whole_inputs import WholeInputPrograms
from jaxserve.runtime.startup import sizing
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.tower_sizing import with_tower
from jaxserve.runtime.startup.whole_input_sizing import for_whole_inputs


class LoadedModel(NamedTuple):
    blueprint: Blueprint
    model: Decoder

    def programs(self, shapes: Shapes) -> Programs:
        blueprint = self.blueprint
        if blueprint.pooler:
            return WholeInputPrograms(self.model, shapes, page_size=blueprint.args.block_size)
        return (TowerPrograms if self.model.tower else Programs)(self.model, shapes, blueprint.pool_dtype)


class ServedModels:
    def __init__(self, target: LoadedModel, draft: LoadedModel | None = None) -> None:
        self.target = target
        self.draft = draft
        self.proposer = proposer_for(target.blueprint.args)
        self.models = [target, draft] if draft else [target]
        if draft:
            draft.model.draft_for(target.model)

    @property
    def weights(self) -> list[jax.Array]:
        """Those that are shared come once."""
        return weights_of(nnx.List([each.model for each in self.models]))

    def initial_shapes(self, memory: int | None) -> Shapes:
        shapes = sizing.initial_shapes(self.target.blueprint.args, self.target.model, memory)
        if self.target.blueprint.pooler:
            return for_whole_inputs(shapes, self.target.blueprint.args, self.target.model.layout.backend.defaults)
        if self.target.model.tower:
            shapes = with_tower(shapes, self.target.model, self.target.model.tower)
        if self.draft and self.proposer:
            shapes = with_draft_cost(shapes, self.target.model, self.draft.model)
            return self.proposer.target_shapes(shapes, self.draft.model)
        return shapes

    def programs(self, shapes: Shapes) -> list[Programs]:
        """For each model, given the target's shapes."""
        programs = [self.target.programs(shapes)]
        if self.draft and self.proposer:
            programs.append(self.draft.programs(self.proposer.draft_shapes(shapes)))
        return programs
