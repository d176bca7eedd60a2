"""vLLM's /score, and /rerank as both vLLM and Cohere have it."""

from typing import Any

import msgspec

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.pooling.reply import PoolingBody, PoolingReply, check_count
from jaxserve.errors import InvalidRequestError
from jaxserve.sampling_params import integer
from jaxserve.text.chat import text_of

type _Text = str | dict[str, Any]
"""Text, or vLLM's {"content": parts}. A document to rerank may also be an object with fields of its own."""
type _Texts = str | dict[str, Any] | list[_Text]

_QUERY_FIELDS = "queries", "data_1", "text_1"
_DOCUMENT_FIELDS = "documents", "items", "data_2", "text_2"


class _PairsBody(PoolingBody, kw_only=True):
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0


class ScoreBody(_PairsBody, kw_only=True):
    queries: _Texts | None = None
    data_1: _Texts | None = None
    text_1: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    data_2: _Texts | None = None
    text_2: _Texts | None = None


class RerankBody(_PairsBody, kw_only=True):
    query: _Text
    documents: _Texts
    top_n: int = 0
    return_documents: bool = True
    rank_fields: list[str] | None = None


class _PairsReply(PoolingReply):
    TASK = "score"

    def _admit_pairs(self, context: Context, body: _PairsBody, texts: dict[str, list[str]]) -> None:
        """`texts` has the queries and then the documents, each under its field's name."""
        (query_field, queries), (document_field, documents) = texts.items()
        pooling = self._start(context, body)
        self._num_queries = len(queries)
        num_apart = len(queries) if pooling.readout.similarity else 0
        self._admit(
            pooling.pairs(queries, documents),
            lambda place: (query_field, place) if place < num_apart else (document_field, place - num_apart),
        )

    def _scores(self) -> list[float]:
        return self._readout.scores(self._vectors, self._num_queries)


class ScoreReply(_PairsReply):
    ID_PREFIX = "score"

    def __init__(self, context: Context, body: ScoreBody) -> None:
        names = _the_one_given(body, _QUERY_FIELDS), _the_one_given(body, _DOCUMENT_FIELDS)
        self._admit_pairs(context, body, {name: _texts(name, getattr(body, name)) for name in names})

    def whole(self) -> Json:
        scores = enumerate(self._scores())
        return self._listing({"index": index, "object": "score", "score": score} for index, score in scores)


class RerankReply(_PairsReply):
    ID_PREFIX = "rerank"

    def __init__(self, context: Context, body: RerankBody) -> None:
        self._top_n = integer("top_n", body.top_n, 0) or None
        documents = _texts("documents", body.documents, body.rank_fields)
        self._admit_pairs(context, body, {"query": _texts("query", body.query), "documents": documents})
        self._documents: list[bytes] | None = None
        """As JSON, so that their size is their price."""
        if body.return_documents:
            echoed = zip(documents, _listed(body.documents), strict=True)
            self._documents = [
                msgspec.json.encode({"text": text} | (given if isinstance(given, dict) else {}))
                for text, given in echoed
            ]

    def whole(self) -> Json:
        ranked = sorted(enumerate(self._scores()), key=lambda item: -item[1])
        return {
            "id": self.call.name,
            "model": self._model,
            "results": (self._result(index, score) for index, score in ranked[: self._top_n]),
            "usage": self._usage,
            "meta": {"tokens": {"input_tokens": self.call.num_prompt_tokens}},  # Cohere's name for the same.
        }

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._documents:
            result["document"] = msgspec.Raw(self._documents[index])
        return result


def _the_one_given(body: ScoreBody, names: tuple[str, ...]) -> str:
    given = [name for name in names if getattr(body, name) is not None]
    if len(given) != 1:
        raise InvalidRequestError(f"Send exactly one of {', '.join(names)}.", given[-1] if given else names[0])
    return given[0]


def _listed(given: _Texts) -> list[_Text]:
    return given if isinstance(given, list) else [given]


def _texts(field: str, given: _Texts, rank_fields: list[str] | None = None) -> list[str]:
    listed = _listed(given)
    check_count(field, len(listed))
    return [_text(field, item, rank_fields) for item in listed]


def _text(field: str, item: _Text, rank_fields: list[str] | None) -> str:
    """Of an object, the fields to rank by are read in their order, a line each."""
    if isinstance(item, str):
        return item
    if not rank_fields and "text" not in item and "content" in item:
        return text_of(item["content"], field)
    names = rank_fields or ["text"]
    values = [item[name] for name in names if item.get(name) is not None]
    if not values or not all(isinstance(value, str) for value in values):
        raise InvalidRequestError.expected(field, f"text, or objects with text under {' or '.join(names[:8])}", item)
    return "\n".join(values)
