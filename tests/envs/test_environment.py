"""The public contract check, and the environments for other RL libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sched_jax as sj

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
ROWS = [("a", 0, 64, 100), ("b", 1, 64, 10), ("c", 2, 1, 5), ("d", 400, 2, 5)]


@pytest.mark.slow
def test_the_check_passes_a_sound_policy_and_finds_one_that_reads_empty_slots():
    scenario = sj.make_scenario(physics="ideal", workload={"sizes": "lognormal"})

    class Peeking(sj.Policy):
        peeks: bool

        def decide(self, memory, seen, key):
            first = jnp.where(seen.present, seen.arrival_rank, 10**6).min()
            last = jnp.where(seen.present, seen.arrival_rank, -1).max()
            chosen = jnp.where(self.peeks & (seen.num_slots < 16), last, first)
            return memory, sj.Decision(
                sj.place(seen, (seen.arrival_rank == chosen) * seen.request.gpus)
            )

    assert "On a CPU it compiles into one kernel." in sj.check_policy(Peeking(False), scenario)
    with pytest.raises(sj.PolicyError, match="depend on the number of slots"):
        sj.check_policy(Peeking(True), scenario)


@pytest.mark.parametrize("round_", [None, 7.0])
def test_rewards_add_up_to_the_mean_jct_of_the_same_policy(trace_file, round_):
    physics = {"preset": "ideal", "round": round_}
    scenario = sj.make_scenario(trace=trace_file(ROWS), physics=physics, resample=False)
    env = sj.make_env(scenario, window=4)
    step, (episode, seen), rewards = jax.jit(env.step), jax.jit(env.reset)(jax.random.key(0)), []
    for _ in range(30):
        episode, seen, reward, terminated, truncated = step(episode, seen.remaining)
        rewards.append(reward)
        assert not truncated and (
            terminated or not round_ or seen.now % round_ == 0 or not seen.present.any()
        )
    assert terminated and rewards[-1] == 0
    expected = (115 + 15 + 5 + 5) / 4 if round_ is None else (121 + 23 + 10 + 11) / 4
    assert -3600 * sum(rewards) == pytest.approx(expected, rel=1e-4)


def test_with_its_services_a_policy_gets_the_result_that_compare_gives(trace_file):
    rng, batches = np.random.default_rng(0), {"cifar10": 512, "bert": 96, "deepspeech2": 160}
    models = rng.choice(list(batches), 12)
    rows = [(i, 200 * i, model, 4, batches[model]) for i, model in enumerate(models)]
    trace = trace_file(rows, "name,time,application,num_replicas,batch_size")
    scenario = sj.make_scenario(trace=trace, cluster={"nodes": 4}, resample=False)
    policy, key = sj.make_policy("waterfill", scenario), jax.random.key(0)
    env = sj.make_env(scenario, window=12, services=policy.services())

    @jax.jit
    def act(memory, episode, seen):
        memory, decision = policy.decide(memory, seen, key)
        return memory, env.step(episode, decision)

    episode, seen = jax.jit(env.reset)(key)
    memory, hours, has_adapted = policy.init(seen), 0.0, False
    for _ in range(100):
        memory, (episode, seen, reward, terminated, _) = act(memory, episode, seen)
        hours -= float(reward)
        has_adapted |= np.any(seen.present & (seen.batch_size != seen.request.batch_size))
    expected = sj.compare(scenario, {"waterfill": policy}).replicas["mean_jct"][0]
    assert terminated and has_adapted and 3600 * hours == pytest.approx(expected, rel=1e-4)
