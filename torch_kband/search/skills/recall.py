"""Skills ranked against a query by BM25."""

import logging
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
        import bm25s

        # It sets its own logger to DEBUG, which would print in any program that has set up logging.
        logging.getLogger("bm25s").setLevel(logging.WARNING)
        index = bm25s.BM25()
        index.index(documents, show_progress=False)
        scores = index.get_scores(terms).tolist()
    return [skill for _, skill in sorted(zip(scores, skills), key=lambda pair: (-pair[0], -pair[1].speedup))]
