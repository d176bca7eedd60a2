"""What a model can be asked for, and how a caller hears that it asked for something else."""

from collections.abc import Sequence
from typing import Literal

from jaxserve.errors import InvalidRequestError
from jaxserve.files.pooler import Pooler

type Task = Literal["generate", "embed", "score", "classify"]

_METHODS: dict[Task, str] = {
    "generate": "LLM.generate, LLM.chat",
    "embed": "LLM.embed",
    "score": "LLM.score",
    "classify": "LLM.classify",
}
_HOW_TO_SCORE = (
    " To score by its embeddings, start it with --runner pooling. If it is a reranker that answers yes or no, "
    """pass --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
)


def tasks_of(pooler: Pooler | None, *, has_head: bool) -> tuple[Task, ...]:
    """A model that generates does not score, or a reranker that was taken for one would rank by chance."""
    if pooler is None and has_head:
        return "generate", "embed"
    if pooler is None or pooler.task == "embed":
        return "embed", "score"
    return ("score", "classify") if len(pooler.labels) == 1 else ("classify",)


def require_task(task: Task, tasks: Sequence[Task], served: Sequence[str] = ()) -> None:
    """`served` names the ways in which this caller can ask for those tasks, if they are not LLM's methods."""
    if task not in tasks:
        advice = _HOW_TO_SCORE if task == "score" and "generate" in tasks else ""
        served = served or [_METHODS[own] for own in tasks]
        problem = f"This model cannot {task}. It serves {', '.join(served)}.{advice}"
        raise InvalidRequestError(problem, "model", code="unsupported_task")
