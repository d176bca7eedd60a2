"""/v1/embeddings."""

import base64
from collections.abc import Iterator
from itertools import batched
from typing import Any, Literal

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.pooling.reply import PoolingBody, PoolingReply

_ROWS_AT_ONCE = 64


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class EmbeddingReply(PoolingReply):
    ID_PREFIX, TASK = "embd", "embed"

    def __init__(self, context: Context, body: EmbeddingBody) -> None:
        self._admit_input(self._start(context, body), body.input)
        self._is_packed = body.encoding_format == "base64"

    def whole(self) -> Json:
        return self._listing(self._items())

    def _items(self) -> Iterator[Json]:
        rows = (row for vectors in batched(self._vectors, _ROWS_AT_ONCE) for row in self._readout.values(vectors))
        for index, row in enumerate(rows):
            embedding = base64.b64encode(row.tobytes()).decode() if self._is_packed else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": embedding}
