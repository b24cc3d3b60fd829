"""One decision of each policy and placer, worked by hand, on 8 GPUs unless stated."""

import jax
import jax.numpy as jnp
import pytest
from observations import LINEAR, counts, decide, elastic, observation, padded

import sched_jax as sj


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fifo", [4, 0, 0, 0, 0]),
        ("fifo_skip", [4, 0, 3, 0, 1]),
        ("sjf", [4, 0, 0, 2, 0]),
        ("sjf_skip", [4, 0, 0, 2, 1]),
        ("srtf", [0, 6, 0, 2, 0]),
        ("srsf", [0, 0, 3, 2, 1]),
    ],
)
def test_priority_rules(name, expected):
    seen = observation([4, 6, 3, 2, 1], held=[[4, 0]], remaining=[90, 20, 30, 10, 50])
    assert counts(sj.make_policy(name), seen) == expected


def test_tiresias_serves_the_least_served_and_wakes_at_the_next_demotion():
    seen = observation([4, 4, 4], run_time=[1000, 0, 800])
    assert counts(sj.make_policy("tiresias"), seen) == [0, 4, 4]
    assert decide(sj.make_policy("tiresias"), seen).wake_after == 12.5
    assert decide(sj.make_policy("tiresias", whole_seconds=True), seen).wake_after == 13
    assert counts(sj.make_policy("tiresias", count_gpus=False), seen) == [4, 4, 0]


def test_optimus_follows_marginal_gain():
    # Gains: 300, 100, 50, 30, 20 for the long job, and 50, 16.7 for the short one.
    assert counts(sj.make_policy("optimus"), elastic([600, 100], [LINEAR] * 2)) == [6, 2]
    assert counts(sj.make_policy("optimus"), elastic([600, 100], [LINEAR] * 2, most=3)) == [3, 3]


@pytest.mark.parametrize("name", ["optimus", "afs"])
def test_a_size_that_gains_nothing_stops_growth_unless_it_may_be_skipped(name):
    seen = elastic([100], [[1, 2, 1.9, 4, 5, 6, 7, 8]])
    assert counts(sj.make_policy(name), seen) == [2]
    assert counts(sj.make_policy(name, skip_dips=True), seen) == [8]


def test_easy_backfills_only_what_cannot_delay_the_head():
    # The head needs 7 GPUs, which are free at 100 s and leave one over. fifo_skip would start the
    # long two-GPU job, and fifo nothing.
    seen = observation([4, 7, 2, 2, 1, 1], held=[[4, 0]], remaining=[100, 50, 500, 90, 500, 500])
    assert counts(sj.make_policy("easy"), seen) == [4, 0, 0, 2, 1, 0]


def test_tetris_trades_alignment_against_work():
    # Alignments 6, 4 and 3; works 600, 40 and 30, scaled by 13/670.
    seen = observation([6, 4, 3], remaining=[100, 10, 10])
    assert counts(sj.make_policy("tetris"), seen) == [0, 4, 3]
    assert counts(sj.make_policy("tetris", work_weight=0), seen) == [6, 0, 0]


def test_drf_shares_equally_up_to_its_cap():
    seen = elastic([600, 100, 5], [LINEAR] * 3, requested=[1, 4, 4])
    assert counts(sj.make_policy("drf"), seen) == [3, 3, 2]
    assert counts(sj.make_policy("drf", cap=1), seen) == [1, 4, 3]


def test_afs_gives_the_shorter_job_more_but_not_all():
    # The short job wins while (f' - f) / f is above the long one's (f' - f) / f'.
    root = [k**0.5 for k in LINEAR]
    assert counts(sj.make_policy("afs"), elastic([600, 100], [root] * 2)) == [4, 4]
    flat = [k**0.2 for k in LINEAR]
    assert counts(sj.make_policy("afs"), elastic([600, 100], [flat, LINEAR])) == [1, 7]
    assert counts(sj.make_policy("afs"), elastic([600, 100], [LINEAR, LINEAR], most=7)) == [4, 4]
    assert counts(sj.make_policy("afs"), elastic([600, 100, 9], [LINEAR] * 3)) == [2, 3, 3]


def test_themis_serves_the_worst_off_first():
    seen = elastic([800, 800], [LINEAR] * 2, most=6, age=[10, 5000])
    assert counts(sj.make_policy("themis"), seen) == [2, 6]
    # When both bid, the product of 1/rho gains more from the young job's speed.
    assert counts(sj.make_policy("themis", fairness=0), seen) == [6, 2]
    assert decide(sj.make_policy("themis"), seen).wake_after == 600


def test_themis_leaves_a_lease_alone():
    seen = elastic([800, 800], [LINEAR] * 2, most=6, age=[10, 5000], held=[[4, 2]])
    themis = sj.make_policy("themis")
    memory = themis.init(seen).replace(began=jnp.float32(-300))
    gpu_job = jax.jit(type(themis).decide)(themis, memory, seen, None)[1].gpu_job
    assert [(gpu_job == slot).sum() for slot in (0, 1)] == [6, 2]


def test_pollux_maximises_the_harmonic_mean_of_speedups():
    # At a fair share of 4, the sum of 1/speedup is 4/a + (4/b)^0.25: least at 6 and 2.
    scaling, unlimited = [LINEAR, [k**0.25 for k in LINEAR]], {"growth": 1e6}
    assert counts(sj.make_policy("pollux", **unlimited), elastic([1, 1], scaling)) == [6, 2]
    assert counts(sj.make_policy("pollux"), elastic([1, 1], scaling)) == [1, 1]


@pytest.mark.parametrize(("age", "expected"), [(40, [4, 4]), (40_000, [6, 2])])
def test_pollux_spares_young_jobs_a_restart(age, expected):
    scaling = [LINEAR, [k**0.25 for k in LINEAR]]
    old = {"held": [[4, 0], [0, 4]], "age": [age] * 2, "is_new": [False] * 2, "restarts": [0, 0]}
    assert counts(sj.make_policy("pollux"), elastic([1, 1], scaling, **old)) == expected


MIXED = {"nodes": 2, "gpus_per_node": 4, "gpu_type": ("t4", "a100")}


def by_node(policy, seen):
    gpu_job = decide(policy, seen).gpu_job
    return [(gpu_job == slot).sum(axis=1).tolist() for slot in range(int(seen.present.sum()))]


def test_sia_gives_the_fast_type_to_the_job_that_gains_from_it():
    seen = elastic([1, 1], [LINEAR] * 2, cluster=MIXED, gpu_speed=[[1, 1.2], [1, 4]])
    assert by_node(sj.make_policy("sia", growth=1e6), seen) == [[4, 0], [0, 4]]


def test_sia_uses_powers_of_two():
    assert counts(sj.make_policy("sia", growth=1e6), elastic([1], [LINEAR], most=7)) == [4]


def test_gavel_gives_the_fast_type_to_the_job_that_gains_from_it():
    seen = observation([4, 4], cluster=MIXED, gpu_speed=[[1, 1.2], [1, 4]])
    assert by_node(sj.make_policy("gavel"), seen) == [[4, 0], [0, 4]]


def test_waterfill_favours_little_work_and_keeps_what_is_nearly_best():
    # Weights 2 and 1 on square roots split the GPUs 4 to 1.
    scaling, knobs = [[k**0.5 for k in LINEAR]] * 2, {"work_exponent": 0.5, "rank_exponent": 0}
    assert counts(sj.make_policy("waterfill", **knobs), elastic([400, 100], scaling)) == [2, 6]
    held = elastic([400, 100], scaling, held=[[3, 0], [1, 4]])
    assert counts(sj.make_policy("waterfill", **knobs), held) == [3, 5]
    assert counts(sj.make_policy("waterfill", **knobs, keep_bonus=0), held) == [2, 6]


def test_waterfill_stays_on_one_node_to_save_traffic():
    seen = elastic([100], [LINEAR], traffic=[1e8])
    assert counts(sj.make_policy("waterfill"), seen) == [8]
    assert counts(sj.make_policy("waterfill", traffic_penalty=1), seen) == [4]


def placed(placer, gpus, held, **cluster):
    """Where a new job goes, on two racks of two nodes of four."""
    sizes = [*map(sum, held), gpus]
    speeds = {"gpu_speed": [[1, 2]] * len(sizes)} if "gpu_type" in cluster else {}
    cluster = {"nodes": 4, "gpus_per_node": 4, "nodes_per_rack": 2} | cluster
    seen = observation(sizes, held=held, cluster=cluster, **speeds)
    gpu_job = jax.jit(sj.place, static_argnums=2)(seen, padded(sizes, "int32"), placer)
    assert (jnp.where(seen.gpu_job >= 0, gpu_job, -1) == seen.gpu_job).all()
    return (gpu_job == len(held)).sum(axis=1).tolist()


@pytest.mark.parametrize(
    ("placer", "two", "six"),
    [
        ("pack", [0, 0, 2, 0], [4, 0, 2, 0]),
        ("emptiest", [2, 0, 0, 0], [4, 0, 0, 2]),
        ("spread", [1, 0, 0, 1], [2, 1, 1, 2]),
        ("topology", [0, 0, 2, 0], [0, 0, 2, 4]),
    ],
)
def test_placers(placer, two, six):
    held = [[0, 3, 2, 0]]  # leaves 4, 1, 2 and 4 free
    assert placed(placer, 2, held) == two
    assert placed(placer, 6, held) == six


def test_the_topology_placer_prefers_one_fast_type():
    mixed = {"gpu_type": ("t4", "a100")}
    assert placed("topology", 2, [[2, 0, 0, 0]], **mixed) == [0, 0, 2, 0]
    assert placed("topology", 7, [[0, 0, 2, 0]], **mixed) == [4, 3, 0, 0]


@pytest.mark.parametrize(
    ("name", "knobs", "message"),
    [
        ("strf", {}, "did you mean 'srtf'"),
        ("fifo", {"placr": "pack"}, "unknown knob of fifo 'placr'"),
        ("fifo", {"placer": "tight"}, "unknown placer 'tight'"),
        ("tiresias", {"thresholds": [5, 1]}, "ascending"),
        ("tiresias", {"whole_seconds": "yes"}, "true or false"),
    ],
)
def test_bad_knobs(name, knobs, message):
    with pytest.raises(sj.InputError, match=message):
        sj.make_policy(name, **knobs)
