from dataclasses import replace

import pytest

from torch_kband.lower.schedule import Work
from torch_kband.page.charts import BOTTOM, TOP, curve_of, roofline_of
from torch_kband.search.roofline import Peaks
from torch_kband.search.summary import Summary, Tried

PEAKS = Peaks(memory_bytes=2e12, cache_bytes=5e12, product_flops=8e14, pointwise_flops=3e13)


def search(*times, work=None):
    return Summary(tuple(Tried("streamed", None, time is not None, time) for time in times), (), 0, work, PEAKS)


def test_the_curve_is_the_best_time_so_far():
    curve = curve_of(search(None, 4.0, 8.0, 2.0, None, 3.0))
    corners = [(2, 4), (3, 4), (3, 4), (4, 4), (4, 2), (6, 2), (6, 2), (6, 2)]
    assert curve.best == [(curve.x.at(trial), curve.y.at(time)) for trial, time in corners]
    assert [number for number, _, (_, y) in curve.marks if y < TOP] == [1, 5]
    assert curve_of(search(None)) is None


@pytest.mark.parametrize("times", [[1.0], [0.0101, 0.0102], [0.3, 1.2], [0.02, 0.11], [1e-6, 1e5]])
def test_any_spread_of_times_has_a_few_ticks(times):
    curve = curve_of(search(*times))
    assert 2 <= len(curve.y.ticks) <= 7 and all(tick == int(tick) for tick in curve.x.ticks)
    assert all(TOP <= curve.y.at(value) <= BOTTOM for value in (*times, *curve.y.ticks))


@pytest.mark.parametrize(
    ("work", "operations", "of_roof", "is_memory_bound"),
    [
        (Work(1e9, 0, 1e10, 1e8), "tensor-core", 0.5, True),
        (Work(1e8, 0, 2e11, 1e9), "tensor-core", 0.25, False),
        (Work(1e8, 0, 0, 3e9), "pointwise", 0.1, False),
    ],
)
def test_the_roof_is_the_resource_that_takes_longest(work, operations, of_roof, is_memory_bound):
    chart = roofline_of(search(1.0, work=work))
    assert (chart.operations, chart.is_memory_bound) == (operations, is_memory_bound)
    assert chart.of_roof == pytest.approx(of_roof) and (chart.kernel[0] < chart.roof[1][0]) == is_memory_bound


def test_there_is_no_roofline_without_a_time_and_work():
    sound = search(1.0, work=Work(1e9, 0, 1e10, 1e8))
    lacking = [search(None, work=sound.work), search(1.0), search(1.0, work=Work(1e9, 0, 0, 0))]
    assert [*map(roofline_of, [*lacking, replace(sound, finalist=None)])] == [None] * 4
