"""Skills ranked against a query by BM25."""

import re
from collections.abc import Sequence

from torch_kband.search.skills.skill import Skill


def words(text: str) -> list[str]:
    """Splits at dots and underscores too, so that `aten._softmax` meets "softmax"."""
    return re.findall(r"[^\W_]{2,}", text.lower())


def ranked(skills: Sequence[Skill], query: str) -> list[Skill]:
    """All of them, best match first, and the larger speed-up first among equals."""
    documents = [words(" ".join([s.name, s.description, s.scope, *s.tags, s.body])) for s in skills]
    known = {word for document in documents for word in document}
    # Each word once: an unrolled loop repeats its operations thousands of times.
    terms = sorted(known.intersection(words(query)))
    scores = [0.0] * len(skills)
    if terms:
        # Not bm25s: importing it starts JAX where that is installed, which takes most of the GPU's memory.
        from rank_bm25 import BM25Plus

        scores = BM25Plus(documents).get_scores(terms).tolist()
    return [skill for _, skill in sorted(zip(scores, skills), key=lambda pair: (-pair[0], -pair[1].speedup))]
