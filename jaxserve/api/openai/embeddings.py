"""/v1/embeddings."""

import base64
import time
from typing import Any, ClassVar, Literal

from msgspec import Struct

from jaxserve.api.call import Call, Json
from jaxserve.api.context import Context
from jaxserve.api.openai.completions import each_prompt
from jaxserve.engine.admission.embeddings import unit_vector
from jaxserve.engine.requests.request import Request


class EmbeddingBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("normalize", "use_activation"), (True,)),
        "messages": (),
        "truncation_side": ("right",),
        "stream": (False,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None


class EmbeddingReply:
    is_stream = False

    def __init__(self, context: Context, body: EmbeddingBody) -> None:
        admission = context.admission
        options = context.admission_options(body.model, body.priority, body.cache_salt)
        params = admission.embedding_params(body.dimensions, body.truncate_prompt_tokens)
        settings = admission.settings(params, embeds=True, **options)
        prompts = each_prompt(
            admission,
            body.input,
            settings,
            add_special_tokens=body.add_special_tokens,
            keeps_text=context.keeps_prompts,
            field="input",
        )
        self.call = Call(name=f"embd-{context.request_id}", settings=settings, prompts=prompts)
        self._model = context.model_name(body.model)
        self._dimensions = body.dimensions
        self._is_packed = body.encoding_format == "base64"

    def whole(self) -> Json:
        tokens = self.call.num_prompt_tokens
        return {
            "id": self.call.name,
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            "data": (self._item(index, request) for index, request in enumerate(self.call.requests)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _item(self, index: int, request: Request) -> Json:
        vector = unit_vector(request.embedding, self._dimensions)
        embedding = base64.b64encode(vector.tobytes()).decode() if self._is_packed else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}
