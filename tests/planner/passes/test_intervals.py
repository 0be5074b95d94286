"""The interval rules against every value of small integer ranges."""

import itertools

import numpy as np
import pytest

from planner.ir.exact import EXACT
from planner.ir.ranges import UNBOUNDED, interval_of

FUNCTIONS = EXACT | {"abs": np.abs, "rem": np.fmod, "div": lambda x, y: np.trunc(x / y)}
ARITY = {"neg": 1, "abs": 1, "clamp": 3, "select_n": 3}
INTERVALS = [(-7, -2), (-3, 4), (0, 0), (0, 1), (1, 1), (2, 9), (4, 4)]
ARITHMETIC = ["add", "sub", "neg", "abs", "mul", "div", "rem", "and", "min", "max", "clamp", "select_n"]


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne"])
def test_an_interval_holds_every_result(name):
    bounded = 0
    for operands in itertools.product(INTERVALS, repeat=ARITY.get(name, 2)):
        low, high = interval_of(name, *operands)
        if (low, high) != UNBOUNDED:
            values = FUNCTIONS[name](*np.meshgrid(*(np.arange(a, b + 1) for a, b in operands)))
            assert low <= values.min() and values.max() <= high, operands
            bounded += 1
    assert bounded >= 7


def test_an_unbounded_operand_can_give_a_bounded_result():
    assert interval_of("rem", UNBOUNDED, (16, 16)) == (-15, 15)
    assert interval_of("and", UNBOUNDED, (15, 15)) == (0, 15)
    assert interval_of("clamp", (0, 0), UNBOUNDED, (15, 15)) == (0, 15)
    assert interval_of("lt", (0, np.inf), (0, 0)) == (0, 0)
    assert interval_of("lt", UNBOUNDED, UNBOUNDED) == (0, 1)
