"""A kernel's profile in a few lines. Raw profiler output makes a model's kernels worse."""

from torch_kband.search.attempt import Attempt
from torch_kband.search.signatures import Signatures


def digest(attempt: Attempt, signatures: Signatures) -> str:
    if not attempt.timed:
        return "It is correct. The interpreter gives no time."
    busy = signatures(attempt)
    source = "measured by Nsight Compute" if signatures.is_counted(attempt) else "a rough estimate"
    lines = [
        f"GPU time: {attempt.milliseconds:.4g} ms.",
        f"Throughput in percent of peak ({source}): SM {busy['sm']:.0f}, DRAM {busy['dram']:.0f}, L2 {busy['l2']:.0f}.",
    ]
    if used := attempt.trial.resources:
        spills = f" and spills {used.spills} words" if used.spills else ""
        lines.append(
            f"Its longest launch has {used.threads} threads a program, takes {used.registers} registers a thread"
            f"{spills}, and {used.shared_bytes / 1024:.0f} KiB of shared memory. Occupancy is {used.occupancy:.0%}."
        )
    return "\n".join(lines)
