"""What the LLM is told. A prompt holds the region's operations and sizes, and never a tensor's values."""

from collections.abc import Sequence
from functools import cached_property

import torch

from torch_kband.cache.fingerprint import TRITON_DISTRIBUTIONS, installed_version
from torch_kband.kernel import form
from torch_kband.kernel.template import as_text
from torch_kband.measure.protocol import Baseline
from torch_kband.region import restatement
from torch_kband.region.graph import Gradient, Region, dtype_name
from torch_kband.region.listing import backward_listing, listing
from torch_kband.search.attempt import Attempt
from torch_kband.search.brief import Brief
from torch_kband.search.digest import digest
from torch_kband.search.families import Written
from torch_kband.search.roofline import memory_floor
from torch_kband.search.signatures import Signatures
from torch_kband.search.skills.skill import Skill
from torch_kband.search.strategies import STRATEGIES
from torch_kband.search.techniques.pack import Pack, lessons
from torch_kband.search.text import cut
from torch_kband.search.turns import Turn

MOST_BASELINE_CHARACTERS = 9_000
MOST_BACKWARD_CHARACTERS = 9_000
MOST_TURNS_SHOWN = 8

_REPLY = """\
Reply with the whole file in one ```python block. Make its first line `# idea: ` and one sentence on what makes it \
fast."""
_LIFTS = """\
The compiler makes fast kernels of formulas over a score matrix: products such as `q @ k.mT`, pointwise operations, \
masks from `arange`, `tril` or inputs, `cumsum`, sums, maxima and softmax along the columns, and a product with \
values. Where the weight is a dot product times a decay that separates into row and column factors, it needs linear \
time."""


def code_block(code: str, language: str = "python") -> str:
    return f"```{language}\n{code.strip()}\n```"


class Prompts:
    def __init__(self, brief: Brief, pack: Pack | None, baseline: Baseline, signatures: Signatures) -> None:
        self._brief, self._pack, self._baseline, self._signatures = brief, pack, baseline, signatures

    def first(self, skills: Sequence[Skill], turns: Sequence[Turn]) -> str:
        code = self._baseline.code
        inductor = code and f"# Inductor's code, to beat\n{code_block(cut(code, MOST_BASELINE_CHARACTERS))}"
        request = f"# Request\nWrite the fastest Triton kernel that you can for this function. {_REPLY}"
        return _join(*self._background(None, skills), inductor, _earlier(turns), request)

    def rewrite(self, parent: Attempt, strategy: str, skills: Sequence[Skill], turns: Sequence[Turn]) -> str:
        request = (
            f"# Request\nMake the current kernel faster with this strategy: **{strategy}**. "
            f"{STRATEGIES[strategy].advice}\n"
            f"Its tile sizes, warps and stages have been tuned already, so changing only those gains nothing. {_REPLY}"
        )
        if strategy == "algorithm":
            request += f"\n\nYou may instead restate the function for the compiler. {_LIFTS}\n{self._restating()}"
        return _join(*self._background(strategy, skills), self.current(parent), _earlier(turns), request)

    def repair(self, failed: Turn) -> str:
        restated = "def restated(" in failed.code
        rules = f"# The form of a restatement\n{_LIFTS}\n{self._restating()}" if restated else self._rules()
        fault = code_block(failed.fault or "", "text")
        request = f"# Request\nFind the cause and repair the file, keeping its idea if that is sound. {_REPLY}"
        return _join(self.task(), rules, f"# The file\n{code_block(failed.code)}", f"It was refused:\n{fault}", request)

    def restate(self) -> str:
        request = (
            f"# Request\nkband's compiler cannot lift this function: {self._brief.unlifted}.\n{_LIFTS}\n"
            f"Restate it as such a formula, equal in exact arithmetic for all inputs.\n{self._restating()}\n{_REPLY} "
            "If there is no such formula, say so and give no code."
        )
        return _join(self.task(), request)

    def task(self) -> str:
        brief, baseline = self._brief, self._baseline
        facts = [f"It runs on {_card(brief.device)}, with Triton {installed_version(*TRITON_DISTRIBUTIONS)}."]
        if baseline.milliseconds is not None:
            floor = memory_floor(brief.region, self._signatures.peaks)
            passes = " for the forward and backward passes together" if brief.region.gradient else ""
            facts.append(f"The baseline ({baseline.name}) takes {baseline.milliseconds:.4g} ms{passes}.")
            facts.append(f"Reading each input and writing each output once takes {floor:.2g} ms.")
        return f"# The function\n{self._function}\n{' '.join(facts)}"

    @cached_property
    def _function(self) -> str:
        region = self._brief.region
        code = code_block(listing(region))
        return _backward_pass(region, region.gradient, code) if region.gradient else code

    def _restating(self) -> str:
        which = "Restate `forward`, with its inputs alone: the compiler then differentiates it.\n"
        return which * bool(self._brief.region.gradient) + restatement.FORM

    def current(self, attempt: Attempt, heading: str = "The current kernel") -> str:
        family, kernel = attempt.candidate.family, attempt.candidate.kernel
        assert kernel is not None
        text, knobs = as_text(kernel, self._brief.region), ""
        if isinstance(family, Written) and family.text:
            values = ", ".join(f"{name} = {value}" for name, value in family.to_dict(attempt.setting).items())
            text, knobs = family.text, values and f"The best setting found: {values}.\n"
        return f"# {heading}\n{code_block(text)}\n{knobs}{digest(attempt, self._signatures)}"

    def _background(self, strategy: str | None, skills: Sequence[Skill]) -> list[str | None]:
        taught = f"# This GPU\n{lessons(self._pack, strategy)}" if self._pack else None
        notes = "\n\n".join(f"## {skill.name}\n{skill.body}" for skill in skills)
        return [self.task(), self._rules(), taught, notes and f"# Skills that paid on earlier kernels\n{notes}"]

    def _rules(self) -> str:
        region, dtype = self._brief.region, dtype_name(self._brief.region.precision)
        if region.precision.itemsize == 2:
            precision = f"Operands of `tl.dot` may be {dtype}; sum in float32."
        elif region.allow_tf32:
            precision = "Compute in float32; `tl.dot` may use TF32."
        else:
            precision = f'Keep {dtype} accuracy: `tl.dot` needs input_precision="tf32x3" or "ieee".'
        shapes = [", ".join(str(list(spec.shape)) for spec in other.inputs) for other in self._brief.other_lengths]
        lengths = f"It is also checked on inputs of shapes {'; and '.join(shapes)}." if shapes else ""
        truth = "the given file" if region.own_kernel else "float64"
        return (
            f"# Correctness\nThe kernel must compute the function for all input values. It is compared with {truth}, "
            "and may err by a few roundings more than PyTorch does. The checks include large, tiny, shifted and "
            "repeated values, logits of -inf, negative indices, and weak and strong decays, so "
            "assume nothing of the data. Among equal values, any "
            f"index may be chosen. {precision} {lengths or 'Shapes and strides are fixed, as listed.'}\n\n"
            f"# The form of a kernel\n{form.FORM.strip()}"
        )


def _backward_pass(region: Region, gradient: Gradient, code: str) -> str:
    count = len(gradient.forward.inputs)
    cotangents = (f"in{n} is the gradient that arrives at result {x}" for n, x in enumerate(gradient.given, count))
    gradients = (f"out{n} is the gradient of in{x}" for n, x in enumerate(gradient.wanted))
    text = (
        f"The kernel is the backward pass of `forward`: it must compute `region`. Its first {count} inputs are those "
        f"of `forward`; {'; '.join((*cotangents, *gradients))}. The forward pass saves nothing else, so recompute "
        "what you need, in memory that is linear in the length. Each gradient is checked at its own scale. Use no "
        f"atomics, whatever the form below allows: every run must give the same bits.\n{code}"
    )
    calls = backward_listing(region)
    written_out = calls and code_block(cut(calls, MOST_BACKWARD_CHARACTERS))
    return f"{text}\nThe same, as the calls that autograd makes:\n{written_out}" if calls else text


def _join(*sections: str | None) -> str:
    return "\n\n".join(filter(None, sections)) + "\n"


def _earlier(turns: Sequence[Turn]) -> str | None:
    def outcome(turn: Turn) -> str:
        if turn.result is None:
            return f"refused: {' '.join((turn.fault or '').split())[:200]}"
        return f"{turn.milliseconds:.4g} ms" if turn.result.timed else "correct"

    lines = [f"- {turn.idea or 'no idea stated'} => {outcome(turn)}" for turn in turns if turn.code]
    return "# Tried so far\n" + "\n".join(lines[-MOST_TURNS_SHOWN:]) if lines else None


def _card(device: torch.device) -> str:
    if device.type != "cuda":
        return "Triton's interpreter"
    card = torch.cuda.get_device_properties(device)
    return f"an {card.name} with {card.multi_processor_count} multiprocessors"
