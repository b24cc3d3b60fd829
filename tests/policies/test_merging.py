"""Policies that share a program decide as they do alone."""

import jax
import numpy as np
import pytest
from matrix import runner, scenario

import sched_jax as sj
from sched_jax.policies.merging import merged
from sched_jax.scenario.simulator import build

OPTIMISED = True  # since the optimiser is what could round the two programs differently


def kinds(policies):
    return len({jax.tree.structure(policy) for policy in policies.values()})


def test_programs_are_shared_unless_other_cores_would_be_idle_or_the_code_is_a_users():
    names = ["fifo", "srtf", "tiresias", "optimus", "waterfill", "gavel", "afs", "slurm"]
    policies, world = {name: sj.make_policy(name) for name in names}, runner("pollux").world
    assert [kinds(merged(policies, world, cores)) for cores in (1, 2, 64)] == [1, 2, 3]
    own = sj.Priority(lambda seen: seen.age)
    assert merged(policies | {"own": own}, world, 1)["own"] is own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "names"),
    [("genai", ["fifo", "srtf", "sia", "waterfill", "slurm"]), ("effects", ["srtf", "qssf"])],
)
def test_merged_policies_give_their_own_results_to_the_bit(case, names):
    run = runner(case)
    run.world = build(scenario(case))[0]  # whose quotas record nothing
    policies = {name: sj.make_policy(name, scenario(case)) for name in names}
    shared = merged(policies, run.world, 1)
    assert kinds(shared) == 1
    together, alone = run.run(shared, 8), run.run(policies, 8)
    for name in names:
        np.testing.assert_equal(together[name][0].jobs, alone[name][0].jobs, name)
    assert len({together[name][0].metrics["mean_jct"].sum() for name in names}) == len(names)
