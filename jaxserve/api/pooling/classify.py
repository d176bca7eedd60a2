"""vLLM's /classify."""

from typing import Any

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.pooling.reply import PoolingBody, PoolingReply


class ClassifyBody(PoolingBody, kw_only=True):
    input: str | list[Any]


class ClassifyReply(PoolingReply):
    ID_PREFIX, TASK = "classify", "classify"

    def __init__(self, context: Context, body: ClassifyBody) -> None:
        self._admit_input(self._start(context, body), body.input)
        assert context.admission.pooling.pooler
        self._labels = context.admission.pooling.pooler.labels

    def whole(self) -> Json:
        return self._listing(self._item(index, vector) for index, vector in enumerate(self._vectors))

    def _item(self, index: int, vector: bytes) -> Json:
        [probs] = self._readout.values([vector])
        return {
            "index": index,
            "label": self._labels[probs.argmax()],
            "probs": probs.tolist(),
            "num_classes": len(probs),
        }
