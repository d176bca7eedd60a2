"""Published models under default settings, from text to numbers. tests/api/test_pooling_routes.py serves two more."""

import numpy as np
import pytest
import transformers as hf
from sentence_transformers import SentenceTransformer

from jaxserve import LLM
from jaxserve.bench.embedding import mixed_passages

pytestmark = pytest.mark.exhaustive
TEXTS = [
    *("", " ", "  Otters   have\tdense fur.\r\n", "Café 🦜 東京 ﬁne ① \u200b", "Выдры держатся за руки."),
    *("<s> <pad> a </s> <mask> [SEP] [PAD]", "An otter swims. " * 200, *mixed_passages(4)),
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "answerdotai/ModernBERT-base",
        "FacebookAI/roberta-base",
    ],
)
def test_an_embedder_gives_sentence_transformers_embeddings(name, quick_cores):
    with LLM(name) as llm:
        embeddings = [output.outputs.embedding for output in llm.embed(TEXTS)]
    np.testing.assert_allclose(embeddings, SentenceTransformer(name).encode(TEXTS, batch_size=1), atol=1e-4, rtol=0)


def test_a_classifier_gives_the_probabilities_of_transformers_pipeline(quick_cores):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with LLM(name) as llm:
        probs = [output.outputs.probs for output in llm.classify(TEXTS)]
    results = hf.pipeline("text-classification", name)(TEXTS, top_k=None, truncation=True)
    expected = [[each["score"] for each in sorted(result, key=lambda each: each["label"])] for result in results]
    np.testing.assert_allclose(probs, expected, atol=1e-4, rtol=0)
