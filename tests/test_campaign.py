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
