"""The environment behind Gymnasium's vector interface."""

import numpy as np
import pytest
from test_environment import ROWS

import sched_jax as sj


def test_gymnasium_resets_each_cluster_when_it_is_done(trace_file):
    gymnasium = pytest.importorskip("gymnasium")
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
