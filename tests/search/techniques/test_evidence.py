import pytest

from torch_kband.search.techniques.evidence import count_matches
from torch_kband.search.techniques.technique import Evidence

PTX = """
.visible .entry shfl_rows(
    shfl.sync.bfly.b32 %r1; // shfl
    @%p1 bra $L__BB0_2;
$L__BB0_1:
    shfl.sync.bfly.b32 %r2;
    add.s32 %r3; // shfl
    @%p2 bra $L__BB0_1;
$L__BB0_2:
    shfl.sync.bfly.b32 %r4;
    .section .debug_info
    shfl
"""
AMDGCN = """
    s_barrier
    s_cbranch_scc1 .LBB0_2
.LBB0_1: ; s_barrier
    s_barrier
    s_cbranch_scc1 .LBB0_1
.LBB0_2:
    s_barrier
"""


@pytest.mark.parametrize(("listing", "subject", "pattern"), [(PTX, "ptx", "shfl"), (AMDGCN, "amdgcn", "s_barrier")])
def test_only_instructions_count_and_only_backward_branches_make_loops(listing, subject, pattern):
    assert count_matches(listing, Evidence(subject, "falls", pattern)) == 3
    assert count_matches(listing, Evidence(subject, "falls", pattern, in_loops=True)) == 1


@pytest.mark.parametrize(
    ("before", "after", "holding"),
    [
        *[(0, 2, {"appears", "rises"}), (1, 2, {"rises"}), (2, 0, {"disappears", "falls"}), (2, 1, {"falls"})],
        *[(0, 0, set()), (2, 2, set())],
    ],
)
def test_evidence_needs_a_change(before, after, holding):
    changes = ("appears", "rises", "disappears", "falls")
    assert {change for change in changes if Evidence("spills", change).holds(before, after)} == holding
