"""The manual's own network, trained as a user would train it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from accelerators import check_for_accelerators, lowered
from paths import ROOT, STORED

import sched_jax as sj
from sched_jax.backend.compiler import guarded_jit
from sched_jax.learn.actor import Choices
from sched_jax.learn.advantages import excess_costs, less_the_others
from sched_jax.learn.driver import Driver
from sched_jax.learn.episodes import Episodes
from sched_jax.learn.experience import Sample, _offer
from sched_jax.learn.losses import ppo_loss, soft_losses
from sched_jax.learn.resume import read_resume

SOURCE = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-network.md").read_text(), re.S)[1]
SMALL = ["workload.jobs=32", "replicas=16"]
KEYS = ["policy._target_=sizer.py:sizer", *SMALL, "train.window=32", "train.validations=2"]
KEYS += ["train.teacher=optimus"]


@functools.cache
def sizer():
    names = {"__name__": __name__}
    exec(SOURCE, names)
    return names["sizer"]()


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "sizer.py").write_text(SOURCE)
    return tmp_path / "sizer.py"


def test_the_manual_s_policy_is_short():
    assert len(SOURCE.splitlines()) < 40


@pytest.mark.slow
def test_it_improves_resumes_logs_and_joins_a_table(command, tmp_path, user_file, monkeypatch):
    keys = [*KEYS, "train.episodes=192", "train.rate=0.01"]
    (tmp_path / "log.py").write_text("def show(row):\n    print('row', row['episodes'])\n")
    status, out, err = command(
        "train", *keys, "tensorboard=true", "callback._target_=log.py:show", "out=whole"
    )
    assert status == 0 and out.startswith("row 0\nrow 96\nrow 192\n"), err
    curve = pd.read_csv(tmp_path / "whole/curve.csv")
    assert curve["loss"].iloc[-1] < curve["loss"][0] - 0.2
    (events,) = (tmp_path / "whole/tensorboard").iterdir()
    assert events.read_bytes().count(b"validation/loss") == 3

    def killed(self, state, key, done, iterate=Driver.iterate):
        if done > 0.6:
            raise KeyboardInterrupt
        return iterate(self, state, key, done)

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "iterate", killed)
        assert command("train", *keys, "out=broken")[0] == 130
    user_file.write_text(SOURCE.replace("nn.tanh", "nn.relu"))
    assert "other settings for policy_code" in command("train", *keys, "out=broken")[2]
    user_file.write_text(SOURCE)
    assert "Going on" in command("train", *keys, "out=broken")[2]
    np.testing.assert_equal(*(read_resume(tmp_path / name)[1] for name in ("whole", "broken")))

    jct = {}
    for name, knobs in {"new": [], "old": ["knobs.sizer.checkpoint=whole"]}.items():
        table = ["policies=[sizer.py:sizer]", *SMALL, *knobs, "report=false", f"out={name}"]
        assert command("compare", *table)[0] == 0
        jct[name] = sj.load_results(tmp_path / name).replicas["mean_jct"].mean()
    assert jct["old"] < 0.9 * jct["new"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sac", "clone", "evolve"])
def test_the_other_methods_improve_it_too(method, command, tmp_path, user_file):
    rate = 0.002 if method == "sac" else 0.02  # whose actor must not outrun its critics
    keys = [f"train.method={method}", "train.episodes=256", f"train.rate={rate}"]
    keys += ["train.batch=32", "train.spread=0.1"] * (method == "evolve")
    status, _, err = command("train", *KEYS, *keys, "out=t")
    assert status == 0, err
    curve = pd.read_csv(tmp_path / "t/curve.csv")
    assert curve["loss"].iloc[-1] < curve["loss"][0] - 0.2


@pytest.mark.slow
def test_an_episode_s_costs_add_up_to_its_metrics():
    scenario = sj.make_scenario(workload={"jobs": 32})
    trainer = sj.make_trainer(sizer(), scenario, {"window": 32})
    plans = guarded_jit(trainer.plan)(
        trainer.init(sizer().params, jax.random.key(0)), jax.random.key(1)
    )
    played = Episodes(trainer.sim).run(plans, trainer.recorder)
    ended, (delay, lost, sent) = played.totals, played.steps.costs.sum(axis=1).T
    assert ended.finished.all() and len(set(ended.mean_jct)) == 16
    np.testing.assert_allclose(
        sent, ended.cross_rack_bytes + ended.cross_node_bytes / 50, rtol=1e-3
    )
    # What is left over is the best that the jobs could do, which is the same within each group.
    for floor in (ended.mean_jct - delay / 32, ended.utility + lost / 32):
        by_group = floor.reshape(4, 4)
        np.testing.assert_allclose(by_group, by_group[:, :1].repeat(4, axis=1), rtol=2e-4)
        assert np.ptp(by_group[:, 0]) > 0.002 * by_group.mean()
    (sample,) = played.samples
    present = np.take_along_axis(played.steps.features[..., 0], sample.step, axis=1)
    is_used, shown = sample.weight > 0, np.expm1(sample.choices.inputs[..., 3])
    np.testing.assert_allclose(shown[is_used], present[is_used], atol=0.01)  # in the right step


@pytest.mark.slow
def test_a_step_over_many_seeds_lowers_for_accelerators():
    class Exact(type(sizer())):
        """The precision of a user's own network is theirs to choose."""

        def logits(self, features):
            with jax.default_matmul_precision("highest"):
                return super().logits(features)

    scenario, actor = sj.make_scenario(workload={"jobs": 16}), Exact(params=sizer().params)
    trainer = sj.make_trainer(
        actor, scenario, {"method": "ppo", "window": 8, "batch": 4}, batching="vmap"
    )
    step = jax.vmap(lambda key: trainer.step(trainer.init(actor.params, key), key))
    check_for_accelerators(lowered(step, jax.random.split(jax.random.key(0))))


@pytest.mark.slow
def test_the_seed_sets_the_initial_weights_unless_they_are_given(command, tmp_path, user_file):
    def start(*keys):
        assert command("train", *KEYS, "train.episodes=0", *keys, "overwrite=true", "out=t")[0] == 0
        return sj.load_params(sizer(), tmp_path / "t").params["params"]["layers_0"]["kernel"]

    first, second = start("seed=0"), start("seed=1")
    assert (first == sizer().params["params"]["layers_0"]["kernel"]).all()
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.5
    assert (start("seed=1") == second).all()
    assert (start("seed=2", "policy.checkpoint=t") == second).all()


@pytest.mark.slow
def test_a_window_that_most_episodes_overflow_is_refused(command, tmp_path, user_file):
    status, _, err = command("train", *KEYS, "train.window=1", "out=t")
    assert status == 1 and "more than train.window=1 jobs" in err and not (tmp_path / "t").exists()


def test_advantages_by_hand():
    time, costs = jnp.array([0, 10, 30, jnp.inf]), jnp.array([[4.0], [6], [0], [0]])
    values = jnp.array([[5.0], [3], [1], [99]])
    found = excess_costs(time, costs, values, horizon=20, bootstrap=10)[:, 0]
    second = 6 * (1 - np.exp(-1)) + np.exp(-1) - 3
    first = 4 * 2 * (1 - np.exp(-0.5)) + np.exp(-0.5) * 3 - 5 + np.exp(-1.5) * second
    np.testing.assert_allclose(found, [first, second, 0, 0], rtol=1e-3)


def test_the_baseline_is_the_others_mean_at_the_same_time():
    time = jnp.array([[0.0, 5, 9], [0, 6, jnp.inf], [0, 2, 5]])
    values = jnp.array([[1.0, 2, 3], [10, 20, 0], [100, 200, 300]])
    np.testing.assert_allclose(less_the_others(time, values)[0], [1 - 55, 2 - 155, 3 - 160])


class Bandit(sj.Actor):
    def logits(self, inputs):
        return self.params + 0 * inputs


def test_a_weighted_sample_stands_for_all_the_choices():
    actor, rows, count = Bandit(params=jnp.log(jnp.array([0.9, 0.1]))), 257, 4000
    choices = actor.choose(jnp.zeros((count, 2)), jnp.ones((count, 2), bool), jax.random.key(0))
    blank = jax.tree.map(lambda x: jnp.zeros_like(x[:rows]), choices)
    empty = Sample(blank, jnp.zeros(rows, jnp.int32), jnp.zeros(rows), jnp.zeros(rows))
    sample, seen = jax.jit(_offer)(actor, (empty, 0), choices, 7, True, jax.random.key(1))
    weight, chosen = sample.weight[:-1] * seen / (rows - 1), sample.choices.chosen[:-1]
    assert seen > 3 * rows and chosen.mean() > 0.25  # the rare option is kept more often
    np.testing.assert_allclose(np.bincount(chosen, weight), [3600, 400], rtol=0.2)


def test_the_losses_by_hand():
    actor = Bandit(params=jnp.log(jnp.array([0.5, 0.25, 0.25, 9])))
    choices = Choices(jnp.zeros((2, 4)), jnp.array([[True] * 3 + [False]] * 2), jnp.array([0, 0]))
    sample, gains = Sample(choices, 0, jnp.log(0.25), 1), jnp.array([1.0, -1])
    np.testing.assert_allclose(ppo_loss(actor, actor.params, sample, gains, 0), [-1.2, 2], 1e-5)
    twins = jnp.array([[2.0, 0, 0, 50], [0, 4, 0, 50]])  # less their means, 1 -1 -1 and -1 3 -1
    climbing, errors = soft_losses(actor, actor.params, twins, sample, gains, 2.0)
    np.testing.assert_allclose(climbing, 1 - 2 * 1.5 * np.log(2), rtol=1e-5)
    np.testing.assert_allclose(errors, [4, 4], rtol=1e-5)


class Plain(sj.Policy):
    params: object = None


class Unlabelled(sj.Actor):
    def logits(self, inputs):
        return self.params

    def act(self, memory, seen, key):
        return memory, sj.Decision(seen.gpu_job), self.choose(seen.now, jnp.ones(2, bool), key)


@pytest.mark.parametrize(
    ("policy", "recipe", "message"),
    [
        (Plain(), {}, "needs a field params that holds arrays"),
        (Plain(np.arange(3)), {}, "only floating-point"),
        (Plain(np.ones(3)), {"method": "ppo"}, "needs a subclass of sj.Actor"),
        (Plain(np.ones(3)), {"teacher": "nobody"}, "unknown train.teacher"),
        (Plain(np.ones(3)), {"batch": 5}, "multiple of train.group"),
        (Plain(np.ones(3)), {"horizn": 5}, "did you mean 'horizon'"),
        (sj.Actor(params=np.ones(2)), {}, "must define act"),
        (Unlabelled(params=np.ones(3)), {}, "for a choice among 2 options"),
        (Unlabelled(params=np.ones(2)), {"method": "clone", "teacher": "fifo"}, "define label"),
        (Unlabelled(params=np.ones(2)), {"batch": 2**16, "choices": 1000}, "GB to record"),
    ],
)
def test_what_cannot_be_trained_is_refused_and_leaves_nothing(policy, recipe, message, tmp_path):
    with pytest.raises((sj.InputError, sj.PolicyError), match=message):
        sj.train(policy, "pollux", tmp_path, recipe=recipe)
    assert not list(tmp_path.iterdir())


def test_stored_parameters_open_only_in_a_network_of_their_shape():
    path = STORED / "own_v1.safetensors"
    loaded = sj.load_params(sizer(), path)
    assert not np.allclose(loaded.logits(jnp.ones(4)), sizer().logits(jnp.ones(4)))
    with pytest.raises(sj.InputError, match="is for another network"):
        sj.load_params(Plain(np.ones(3)), path)
    with pytest.raises(sj.InputError, match="holds dars"):
        sj.load_params(sizer(), STORED / "dars_v1")
