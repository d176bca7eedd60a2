"""Find the passage that answers a question: an embedder picks a few candidates, and a reranker reads those closely.

python examples/retrieval.py [QUESTION]
"""

import sys

import numpy as np

from jaxserve import LLM

question = sys.argv[1] if len(sys.argv) > 1 else "How do otters keep warm?"
passages = [
    "Sea otters have no blubber. Their fur, the densest of any animal, traps a layer of air against the cold.",
    "Otters hold hands while they sleep, so that they do not drift apart.",
    "Emperor penguins huddle in their thousands to keep warm through the winter.",
    "Sourdough rises slowly, because wild yeast is weaker than baker's yeast.",
    "The Moon's pull on the oceans makes two tides a day.",
]

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    index = np.array([output.outputs.embedding for output in embedder.embed(passages, prompt_name="document")])
    [query] = embedder.embed(question, prompt_name="query")
nearest = np.argsort(-index @ query.outputs.embedding)[:3]
candidates = [passages[place] for place in nearest]

with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = [output.outputs.score for output in reranker.score(question, candidates)]
for score, passage in sorted(zip(scores, candidates, strict=True), reverse=True):
    print(f"{score:6.2f}  {passage}")
