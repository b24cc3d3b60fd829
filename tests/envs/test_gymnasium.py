"""The environment behind Gymnasium's vector interface."""

import gymnasium
import numpy as np
import pytest
from test_environment import ROWS

import sched_jax as sj


def test_gymnasium_resets_each_cluster_when_it_is_done(trace_file):
    scenario = sj.make_scenario(trace=trace_file(ROWS), physics="ideal", resample=False)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        sj.make_vector_env(scenario, num_envs=2, window=4)
    )
    seen, _ = envs.reset(seed=0)
    for _ in range(18):
        assert envs.observation_space.contains(seen)
        seen, *_ = envs.step(np.stack([seen[0, :, 3], -seen[1, :, 4]]))  # SRTF, and oldest first
    assert sorted(-3600 * np.array(envs.return_queue)) == pytest.approx(
        [35, 35, 81.75, 81.75], rel=1e-4
    )
    with pytest.raises(sj.InputError, match="actions must be numbers"):
        envs.step(np.zeros(3))


def test_each_cluster_has_its_own_seed_and_can_be_reset_alone():
    scenario = sj.make_scenario(physics="ideal", workload={"jobs": 8, "sizes": "lognormal"})
    envs, actions = sj.make_vector_env(scenario, num_envs=2, window=8), np.zeros((2, 8))
    with pytest.raises(sj.InputError, match="reset every cluster once"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    first, _ = envs.reset(seed=5)
    assert not np.array_equal(*first)
    np.testing.assert_array_equal(envs.reset(seed=[6, 5])[0], first[::-1])
    envs.reset(seed=[5, 6])
    unbroken = [envs.step(actions)[0] for _ in range(2)]
    following, _ = envs.reset()
    assert not np.array_equal(following[0], first[0])

    envs.reset(seed=5)
    envs.step(actions)
    seen, _ = envs.reset(seed=[None, 9], options={"reset_mask": np.array([True, False])})
    np.testing.assert_array_equal(seen, [following[0], unbroken[0][1]])
    np.testing.assert_array_equal(envs.step(actions)[0][1], unbroken[1][1])
    np.testing.assert_array_equal(envs.reset(seed=[5, None])[0], [first[0], following[1]])
    for bad in ({"seed": [1]}, {"seed": -1}, {"options": {"reset_mask": np.array([1, 0])}}):
        with pytest.raises(sj.InputError, match=r"seed|reset_mask"):
            envs.reset(**bad)
