"""What every class of op has to be."""

import dataclasses
import inspect

import pytest

import autopm.backend.emitter  # noqa: F401
from autopm.backend.registry import lowering_of
from planner.ir import ops
from planner.ir.graph import Op

CLASSES = [
    each for each in vars(ops).values() if inspect.isclass(each) and issubclass(each, Op) and hasattr(each, "kind")
]


def test_every_op_has_a_lowering():
    assert len(CLASSES) > 40
    # A large constant has become an argument by the time a plan is emitted.
    assert {each for each in CLASSES if not lowering_of(each)} == {ops.LargeConstant}


def test_ops_are_frozen_and_say_what_they_do():
    assert all(each.__dataclass_params__.frozen and each.__dict__["__doc__"] for each in CLASSES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ops.Transpose((1, 0)).permutation = (0, 1)


def test_a_changed_copy_works_out_its_dims_again():
    op = ops.Transpose((1, 0))
    assert (op.einsum.outputs, op.batched().einsum.outputs) == (((1, 0),), ((0, 2, 1),))
    assert str(op.batched()) == "transpose[permutation=(0, 2, 1)]"
