"""What these routes share: their common fields, how their inputs are admitted, and the frame of their replies."""

import time
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, ClassVar, Literal

from msgspec import Struct

from jaxserve.api.call import Call, Json
from jaxserve.api.context import Context
from jaxserve.api.openai.completions import MAX_SEQUENCES
from jaxserve.config.pooling import PoolingParams
from jaxserve.engine.admission.pooling_call import Admitted, PoolingCall
from jaxserve.engine.admission.tasks import Task
from jaxserve.errors import InvalidRequestError


class PoolingBody(Struct, kw_only=True):
    """Any field that PoolingParams has too is passed on to it."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("messages", "chat_template", "mm_processor_kwargs", "media_io_kwargs", "input_type"), ()),
        **dict.fromkeys(("normalize", "activation", "softmax"), ()),  # vLLM's old names for use_activation.
        **dict.fromkeys(("dimensions", "max_tokens_per_query", "max_tokens_per_doc", "relevant_spans"), (0,)),
        "max_chunks_per_doc": (1,),
        "padding": ("do_not_pad",),
        "stream": (False,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    model: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int = 0
    cache_salt: str | None = None


class PoolingReply:
    ID_PREFIX: ClassVar[str]
    TASK: ClassVar[Task]
    is_stream = False

    def _start(self, context: Context, body: PoolingBody) -> PoolingCall:
        """Checks all but the inputs, which `_admit` takes next."""
        names = [field.name for field in fields(PoolingParams) if field.name in body.__struct_fields__]
        pooling = PoolingCall(
            context.admission, self.TASK, PoolingParams(**{name: getattr(body, name) for name in names})
        )
        settings = pooling.settings(**context.admission_options(body.model, body.priority, body.cache_salt))
        self.call = Call(name=f"{self.ID_PREFIX}-{context.request_id}", settings=settings, prompts=[])
        self._model = context.model_name(body.model)
        self._readout = pooling.readout
        return pooling

    def _admit(self, inputs: Iterable[Admitted], name_of: Callable[[int], tuple[str, int]]) -> None:
        """`name_of` gives an input's field, and its place there."""
        for place, admitted in enumerate(inputs):
            if isinstance(admitted, InvalidRequestError):
                field, index = name_of(place)
                raise InvalidRequestError(f"{field}[{index}]: {admitted}", field, code=admitted.code)
            self.call.prompts.append(admitted)

    def _admit_input(self, pooling: PoolingCall, given: str | list[Any]) -> None:
        """The field `input`, which holds text or token ids, or a list of either."""
        listed = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        check_count("input", len(listed))
        self._admit(pooling.inputs(listed), lambda place: ("input", place))

    @property
    def _vectors(self) -> list[bytes]:
        return [request.embedding for request in self.call.requests]

    @property
    def _usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self.call.num_prompt_tokens)

    def _listing(self, items: Iterable[Json]) -> Json:
        return {
            "id": self.call.name,
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            "data": items,
            "usage": self._usage,
        }


def check_count(field: str, count: int) -> None:
    if not 0 < count <= MAX_SEQUENCES:
        raise InvalidRequestError(f"{field} has {count:,} items, and a call takes from 1 to {MAX_SEQUENCES:,}.", field)
