"""What the spaces of kernels share: each schedule's kernel is written once."""

from abc import ABC, abstractmethod

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule, Work
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import Region


class Drafting(ABC):
    def __init__(self, region: Region) -> None:
        self.region = region
        self._drafts: dict[Schedule, KernelDraft] = {}

    @abstractmethod
    def _write(self, draft: KernelDraft, schedule: Schedule) -> None: ...

    def _arithmetic(self, exact_dots: bool = False) -> Arithmetic:
        return Arithmetic(self.region.precision.itemsize == 2, self.region.allow_tf32, exact_dots)

    def _draft(self, schedule: Schedule) -> KernelDraft:
        if schedule not in self._drafts:
            draft = KernelDraft(self._arithmetic(schedule.exact_dots))
            self._write(draft, schedule)
            self._drafts[schedule] = draft
        return self._drafts[schedule]

    def build(self, schedule: Schedule) -> Kernel:
        return self._draft(schedule).kernel()

    def inner_schedules(self, schedule: Schedule) -> list[Schedule]:
        return self._draft(schedule).inner_schedules

    def build_alike(self, schedule: Schedule, inner: list[Schedule]) -> Kernel:
        """So that its text at other sizes, with the same inner schedules, differs in numbers only."""
        draft = KernelDraft(self._arithmetic(schedule.exact_dots), imposed=inner) if inner else self._draft(schedule)
        if inner:
            self._write(draft, schedule)
        return draft.kernel(alike=True)

    def work(self, schedule: Schedule) -> Work:
        cost = self._draft(schedule).cost
        return Work(self.region.stored_bytes, cost.moved_bytes, cost.product_flops, cost.pointwise_flops)
