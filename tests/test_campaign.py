import pytest
import torch

from tests import campaign


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 5])
def test_a_program_of_each_kind_gets_a_right_kernel(seed):
    word, lowerings = campaign.run(seed, "cpu")
    assert word == "right" and lowerings


def test_a_result_is_off_past_the_tolerance_unless_eager_is_too():
    truth = torch.ones(8, dtype=torch.float64)
    assert campaign.is_off(truth * 1.001, truth, truth, torch.float32)
    assert campaign.is_off(truth * torch.nan, truth, truth, torch.float32)
    assert not campaign.is_off(truth * 1.001, truth * 1.0005, truth, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [393, 1484], ids=["eager is close by chance", "the truth is zero by chance"])
def test_a_small_gradient_is_not_judged_by_one_cotangent(seed):
    word, lowerings = campaign.run(seed, "cpu")
    assert word.startswith("right") and "streamed backward" in lowerings


@pytest.mark.parametrize(("size", "draws"), [(1, 64), (24, 3), (64, 1), (1000, 1)])
def test_only_a_small_result_gets_more_draws_and_its_bound_stays(size, draws):
    truth, seen = torch.ones(size, dtype=torch.float64), set()

    def compared(draw):
        seen.add(draw)
        return [(truth * (1 + 1.01 * campaign.TOLERANCE[torch.float32]), truth, truth)]

    assert campaign.is_off_over_draws(compared, 0, torch.float32)
    assert seen == set(range(draws))
