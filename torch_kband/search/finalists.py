"""Which kernels go to the full gate, and in which order."""

from collections.abc import Iterator, Sequence

from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.strategies import arithmetic

MOST_VERDICTS = 4  # for derived kernels, and as many again for written ones


def finalists(history: Sequence[Attempt], unreached: Sequence[Candidate], proposer: BuiltIn) -> Iterator[Candidate]:
    """Each is for when all before it have failed the gate. Other arithmetic goes first, measured or not."""
    correct = [attempt for attempt in history if attempt.correct]
    # A written family's first correct kernel has passed every case already, unlike its tuned relatives.
    proven = set({one.candidate.family: one.candidate for one in reversed(correct)}.values())
    ranked = [attempt.candidate for attempt in sorted(correct, key=lambda attempt: attempt.milliseconds)]
    ranked += [candidate for candidate in unreached if not candidate.written]

    def kind(candidate: Candidate) -> tuple[object, ...]:
        return (candidate.family, candidate in proven) if candidate.written else arithmetic(candidate.setting)

    failed, counts = set(), {False: 0, True: 0}
    candidate = next(iter(ranked), None)
    while candidate:
        yield candidate
        failed.add(kind(candidate))
        counts[candidate.written] += 1
        ranked = [other for other in ranked if other is not candidate and counts[other.written] < MOST_VERDICTS]
        may_vary = not candidate.written and counts[False] < MOST_VERDICTS
        variants = candidate.family.neighbours(candidate.setting, "algorithm") if may_vary else []
        candidate = (
            next((other for other in ranked if kind(other) not in failed), None)
            or proposer.first_new(candidate.family, (one for one in variants if arithmetic(one) not in failed))
            or next(iter(ranked), None)
        )
