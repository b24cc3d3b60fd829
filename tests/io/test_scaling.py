"""`cluster.scale` multiplies the GPUs of each type and partition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sched_jax as sj
from sched_jax.cluster.spec import ClusterSpec

SITE = """NodeName=c[1-7] CPUs=8
NodeName=a1 Gres=gpu:a100:8
NodeName=c[8-12] CPUs=8
NodeName=v[1-4] Gres=gpu:v100:4
NodeName=a[2-5] Gres=gpu:a100:8
PartitionName=cpu Nodes=c[1-12]
PartitionName=debug Nodes=a1
PartitionName=main Nodes=a[2-5],v[1-4]
"""


def site(tmp_path, scale):
    (tmp_path / "slurm.conf").write_text(SITE)
    return sj.make_scenario(cluster={"file": tmp_path / "slurm.conf", "scale": scale}).cluster


def gpus(spec):
    return np.asarray(spec.build().has_gpu).sum(axis=1)


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.25, 3])
def test_each_type_and_partition_is_scaled(tmp_path, scale):
    spec = site(tmp_path, scale)
    built, sizes, partitions = spec.build(), gpus(spec), spec.at_scale().layout.partitions
    by_type = dict(zip(built.gpu_types, np.bincount(built.gpu_type, sizes), strict=True))
    assert by_type == {"a100": 40 * scale, "v100": 16 * scale}
    assert [sizes[own].sum() for own in partitions.values()] == [0, 8 * scale, 48 * scale]
    assert partitions["cpu"].sum() == 12 * scale
    assert f"partition debug 8 to {8 * scale:.0f}," in spec.notes[-1]


@pytest.mark.parametrize(
    ("sizes", "scale", "expected"),
    [
        ([4, 4], 1.2, [4, 4, 2]),
        ([4] * 16, 1.2, [4] * 19),
        ([4] * 16, 1.24, [4] * 20),
        ([4, 4, 4], 0.5, [4, 2]),
        ([8, 8, 2, 2], 1.5, [8, 8, 8, 2, 2, 2]),
    ],
)
def test_nodes_are_whole_unless_that_would_miss_the_factor(sizes, scale, expected):
    spec = ClusterSpec(nodes=len(sizes), gpus_per_node=sizes, scale=scale)
    assert gpus(spec).tolist() == expected
    assert ("partly filled" in spec.notes[0]) == (min(expected) < min(sizes))


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([0, 1, 2, 4, 8]), max_size=30),
    st.floats(0.2, 0.85) | st.floats(1.15, 4),
)
def test_any_mix_of_sizes_comes_near_the_factor(others, scale):
    sizes = [8, 8, 8, *others]
    scaled = ClusterSpec(nodes=len(sizes), gpus_per_node=sizes, scale=scale).at_scale()
    error = abs(sum(scaled.gpus_per_node) - scale * sum(sizes))
    assert error <= 0.5 + 0.1 * abs(scale - 1) * sum(sizes) and max(scaled.gpus_per_node) <= 8


@pytest.mark.parametrize(
    ("scale", "message"),
    [(1.001, "too near 1 to add or remove any of 56 GPUs"), (0.05, "no GPU of partition debug")],
)
def test_a_factor_that_cannot_be_met_is_refused(tmp_path, scale, message):
    with pytest.raises(sj.InputError, match=message):
        site(tmp_path, scale).build()
