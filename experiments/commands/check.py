"""`sched-jax check`: runs the policy contract on a scheduler."""

from omegaconf import DictConfig

from sched_jax import check_policy

from .common import show
from .config import keys_of, policy_from, scenario_from, settings


def run(config: DictConfig) -> None:
    values = settings(config, keys_of("check"))
    scenario = scenario_from(values)
    policy = policy_from("policy", values["policy"] or {}, scenario)
    show("\n".join(check_policy(policy, scenario)))
