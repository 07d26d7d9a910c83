"""Each of the judge's tests of values has a fault that it alone sees, so none can go unnoticed.

`test_choices.py` and `test_noise_model.py` do the same for the two tests of choices.
"""

import pytest
import torch

from kimi_ref.parity.judge.noise import tail_for
from kimi_ref.parity.judge.stage import Components, Stage
from kimi_ref.parity.judge.value_tests import run_tests

ROWS, WIDTH, NOISE = 200, 400, 0.004


def randn(seed):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed)).double()


def one_row_of_a_massive_channel(golden, twins, theirs):
    """One value among many hardly moves the row once each is divided by its own noise."""
    golden[:, 0] = 100
    theirs[7, 0] += 15 * NOISE * 100


def one_row_beside_a_massive_channel(golden, twins, theirs):
    golden[:, 0] = 100
    theirs[7, 1:] += 12 * NOISE * randn(99)[0, 1:]


def a_little_in_every_row(golden, twins, theirs):
    """A few sensitive rows raise the budget of all the others."""
    for twin in twins:
        twin[::5] *= 2
    theirs += 3 * NOISE * randn(99)


def one_channel(golden, twins, theirs):
    theirs[:, 5] += 20 * NOISE * randn(99)[:, 0]


def a_gain(golden, twins, theirs):
    theirs += 1.6 * NOISE * golden


def failing(fault):
    golden, errors = randn(0), [NOISE * randn(seed) for seed in range(1, 10)]
    *twins, theirs = errors
    fault(golden, twins, theirs)
    for error in errors:
        error[:, 0] += NOISE * (golden[:, 0] == 100) * 100 * error[:, 1].sign()
    every = torch.ones(ROWS, dtype=torch.bool)
    whole = Components("whole tap", str, 1, slice(None), torch.zeros(ROWS, 1, dtype=torch.long))
    stage = Stage.of(
        golden + theirs,
        golden,
        [golden + twin for twin in twins],
        real=every,
        held=every,
        dtype=torch.bfloat16,
        tail=tail_for(ROWS + WIDTH),
        components=[whole],
    )
    return [measure.test for measure in run_tests(stage) if measure.share > 1]


@pytest.mark.parametrize(
    ("fault", "tests"),
    [
        (lambda *_: None, []),
        (one_row_of_a_massive_channel, ["row"]),
        (one_row_beside_a_massive_channel, ["whitened row"]),
        (a_little_in_every_row, ["median row"]),
        (one_channel, ["whitened channel"]),
        (a_gain, ["whole tap gain"]),
    ],
)
def test_a_fault_that_one_test_alone_sees(fault, tests):
    assert failing(fault) == tests
