import os
import time

import numpy as np
import pytest

from tests.fuzz import programs
from tests.fuzz.runner import verdicts

ONCE_FAILED = [156, 165, 243, 343, 427, 489, 560, 1271, 3911, 4588, 10038, 10045, 10057, 10171, 10262, 11060]
ONCE_FAILED += [13295, 13568, 13697, 16263, 16803, 17841, 21312, 21412, 22074, 22075, 23941]
ONCE_FAILED += [pytest.param(seed, marks=pytest.mark.slow) for seed in (24417, 29945, 30067, 30119)]
SEEDS = [*ONCE_FAILED, *range(10_000, 10_008)]
SEEDS += range(30_000, 30_003)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_the_one_device_answer(seed):
    program = programs.generate(seed)
    fault = programs.judge(program).fault
    assert not fault, f"{program}\n{fault}"


def test_a_seed_always_gives_the_same_program():
    assert str(programs.generate(3)) == str(programs.generate(3)) != str(programs.generate(4))


def test_a_wrong_answer_is_noticed(monkeypatch):
    source = "def program(a):\n    return [shard(a, [0])]\n"
    program = programs.Program(0, source, {"a": np.arange(8.0)}, {}, [None], (2,), 0, False)
    monkeypatch.setattr(programs.autopm, "shard_tensor", lambda x, _: x.at[3].add(2.0**-40))
    assert "Mismatched elements: 1 / 8" in programs.judge(program).fault


def unreliable(seeds, pipe):
    for seed in seeds:
        pipe.send(f"program {seed}")
        if seed == 1:
            os._exit(9)
        if seed == 3:
            time.sleep(600)
        pipe.send(("", (), False, 0.0))


@pytest.mark.slow
def test_the_runner_outlives_a_crash_and_a_hang():
    faults = [fault for _, _, fault, *_ in verdicts(range(5), 1, unreliable)]
    assert faults == ["", "crash: exit code 9", "", "hang: no answer in 1 s", ""]
