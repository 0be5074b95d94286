import os
import time

import numpy as np
import pytest

from tests.fuzz import programs
from tests.fuzz.comparison import EXACT, SUMMED, Settings, compare
from tests.fuzz.regressions import REGRESSIONS
from tests.fuzz.runner import verdicts

SEEDS = {"primitives": 6, "idioms": 3, "stencils": 8, "neighbours": 5, "sorts": 3, "order": 2}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_program_that_once_failed_gives_the_one_device_answer(name):
    assert compare(*REGRESSIONS[name])


@pytest.mark.parametrize(
    ("theme", "seed"),
    [(theme, seed) for theme, count in SEEDS.items() for seed in range(count)],
)
def test_a_random_program_gives_the_one_device_answer(theme, seed):
    program = programs.generate(seed, theme)
    fault = programs.judge(program).fault
    assert not fault, f"{program}\n{fault}"


def test_a_seed_always_gives_the_same_program():
    assert str(programs.generate(3)) == str(programs.generate(3)) != str(programs.generate(4))


def fault_if_changed(monkeypatch, change, tolerance):
    source = "def program(a):\n    return [shard(a, [0])]\n"
    program = programs.Program("changed", source, {"a": np.arange(8.0)}, {}, tolerance, Settings((2,)))
    monkeypatch.setattr(programs.autopm, "shard_tensor", lambda x, _: change(x))
    return programs.judge(program).fault


def test_a_wrong_answer_is_noticed(monkeypatch):
    assert "Mismatched elements: 1 / 8" in fault_if_changed(monkeypatch, lambda x: x.at[3].add(2.0**-40), SUMMED)


def test_the_sign_of_a_zero_counts_unless_it_comes_out_of_a_sum(monkeypatch):
    assert "zeros of result 0" in fault_if_changed(monkeypatch, lambda x: x.at[0].set(-0.0), EXACT)
    assert not fault_if_changed(monkeypatch, lambda x: x.at[0].set(-0.0), SUMMED)


def unreliable(seeds, pipe):
    for seed in seeds:
        pipe.send(f"program {seed}")
        if seed == 1:
            os._exit(9)
        if seed == 3:
            time.sleep(600)
        pipe.send(("", (), False, (), 0.0))


@pytest.mark.slow
def test_the_runner_outlives_a_crash_and_a_hang():
    faults = [fault for _, _, fault, *_ in verdicts(range(5), 1, unreliable)]
    assert faults == ["", "crash: exit code 9", "", "hang: no answer in 1 s", ""]
