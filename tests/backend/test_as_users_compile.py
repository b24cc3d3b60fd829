"""Most tests compile quickly and with few optimisations. These run again as a user's run would."""

import os
import subprocess
import sys

import pytest
from conftest import QUICK_XLA
from paths import ROOT

CONTRACT = "invariants or alone_in_a_batch or is_down or by_vmap"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (
            ["policies/test_contract.py", "policies/test_batching.py"],
            f"({CONTRACT}) and optimus-effects",
        ),
        (["learn/test_own_network.py"], "improves"),
    ],
    ids=["contract_and_vmap", "training"],
)
def test_with_the_optimisations_that_users_get(files, chosen):
    flags = os.environ.get("XLA_FLAGS", "").replace(QUICK_XLA, "")
    variables = os.environ | {"ALL_OPTIMISED": "1", "XLA_FLAGS": flags}
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, *files]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout  # it is also not 0 if no test was chosen
