"""The shapes in the engine's annotations are those that it computes with."""

import os
import subprocess
import sys

import numpy as np
import pytest
import shapes
from jax import Array
from jaxtyping import Float, Int, jaxtyped


@pytest.mark.slow
def test_every_annotation_that_a_step_meets_is_true():
    command = [sys.executable, "-c", "import shapes; shapes.main()"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    checked, *untrue = done.stdout.splitlines()
    assert int(checked) > 500 and not untrue, "\n".join(untrue)


def test_a_wrong_length_dtype_or_result_is_noticed(monkeypatch):
    @jaxtyped(typechecker=shapes.checker)
    def first(one: Float[Array, " n"], other: Float[Array, " n"]) -> tuple[Int[Array, ""]]:
        return (one[0].astype(int),) if one[0] else (one,)

    def untrue(*arguments):
        monkeypatch.setattr(shapes, "untrue", {})
        first(*arguments)
        return [where.rpartition(".")[2] for where in shapes.untrue]

    assert untrue(np.ones(2), np.ones(2)) == []
    assert untrue(np.ones(2), np.ones(3)) == untrue(np.ones(2), np.ones(2, int)) == ["first(other)"]
    assert untrue(np.zeros(2), np.ones(2)) == ["first"]
