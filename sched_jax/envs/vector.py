"""Makes the vector environment. Gymnasium is optional, so it is imported only then."""

from typing import Any

from ..errors import InputError, check_count
from ..scenario.presets import Scenario
from ..sim.interface import Services
from .environment import RewardFn, make_env


def make_vector_env(
    scenario: Scenario | str = "pollux",
    *,
    num_envs: int,
    window: int | None = None,
    services: Services | None = None,
    reward: RewardFn | None = None,
) -> Any:
    """Makes a Gymnasium `VectorEnv` of `num_envs` clusters, each as `make_env` makes it.

    Args:
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        num_envs: The number of clusters.
        window: The most jobs that can be present at once, and so the size of an action. By default
            it is that of `make_sim`.
        services: What the runtime does for jobs, as for `make_env`.
        reward: Your own reward function, as for `make_env`.

    Returns:
        A `VectorEnv` whose observations are the environment's `features`, and whose actions are
        a priority for each slot.
    """
    try:
        from .gymnasium_env import ClusterVectorEnv
    except ImportError as error:
        raise InputError("make_vector_env needs Gymnasium: pip install gymnasium") from error
    env = make_env(scenario, window=window, services=services, reward=reward)
    return ClusterVectorEnv(env, check_count("num_envs", num_envs, 1, 2**20))
