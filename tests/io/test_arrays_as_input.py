"""Arrays and scalars of NumPy and JAX, in place of files, lists and numbers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.run.comparison import Comparison

GBPS = np.array([[99, 2.5, 3], [2.5, 98, 5], [1, 5, 97]])
NAMES = ["a", "b", "c"]


def spec(matrix, name="pollux", **keys):
    return sj.make_scenario(name, cluster={"bandwidth_gbps": matrix, **keys}).cluster


def gbps(cluster):
    return (np.asarray(cluster.build().topology.bandwidth) / 1.25e8).round(3).tolist()


@pytest.mark.parametrize(
    "form",
    [np.array, jax.device_put, np.ndarray.tolist, list, pd.DataFrame],
    ids=lambda form: form.__name__,
)
@pytest.mark.parametrize("name", ["pollux", "genai"])
def test_a_matrix_gives_the_cluster_that_its_file_gives(tmp_path, name, form):
    np.savetxt(tmp_path / "gbps.csv", GBPS, delimiter=",")
    from_file = sj.make_scenario(name, cluster={"file": tmp_path / "gbps.csv"}).cluster
    given = spec(form(GBPS), name)
    assert gbps(given) == [[99, 2.5, 1], [2.5, 98, 5], [1, 5, 97]]
    jax.tree.map(np.testing.assert_array_equal, given.build(), from_file.build())


def test_empty_entries_take_their_mirror_or_the_scenario():
    assert gbps(spec([[0, None], [7, 0]])) == [[16, 7], [7, 16]]
    assert gbps(spec([[np.inf, 7], [9, np.nan]], nic_gbps=5)) == [[16, 5], [5, 16]]


def test_a_frame_is_joined_with_files_by_its_labels(tmp_path):
    (nodes := tmp_path / "nodes.csv").write_text("node,gpus\nc,8\na,4\nb,2\n")
    frame = pd.DataFrame(GBPS, NAMES, NAMES)[["b", "c", "a"]]
    assert gbps(spec(frame, file=nodes)) == [[97, 1, 5], [1, 99, 2.5], [5, 2.5, 98]]
    with pytest.raises(sj.InputError, match="bandwidth_gbps: must name its nodes"):
        spec(GBPS, file=nodes)


def test_matrices_of_one_size_stack():
    clusters = [spec(matrix).build() for matrix in (GBPS, np.ones((3, 3)), 1 - np.eye(3))]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *clusters)
    assert stacked.topology.measured.shape == (3, 3, 3)


def test_a_config_records_a_matrix_by_its_digest():
    def recorded(**cluster):
        scenario = sj.make_scenario(cluster=cluster, workload={"sizes": "lognormal"})
        return Comparison(scenario, ["fifo"]).config["cluster"]

    changed = np.where(GBPS == 1, 2, GBPS)
    first, second = recorded(bandwidth_gbps=GBPS), recorded(bandwidth_gbps=changed)
    assert first["layout"].startswith("sha256:") and first["layout"] != second["layout"]
    assert "bandwidth_gbps" not in first | recorded()


@pytest.mark.parametrize(
    ("matrix", "keys", "message"),
    [
        (5, {}, r"square matrix .* shape is \(\)"),
        (np.ones((2, 3)), {}, r"square matrix .* shape is \(2, 3\)"),
        (np.ones((4, 2, 2)), {}, "square matrix"),
        ([[1]], {}, "2 or more nodes"),
        ([[1, 2], [3]], {}, "all of one length"),
        ("gbps.csv", {}, "rows of numbers"),
        ([[0, 0], [1, 0]], {}, r"bandwidth_gbps\[0\]\[1\] must be from 0.001"),
        ([[0, None], [None, 0]], {}, r"\[0\]\[1\] must be"),
        ([[9, 1], [1, 0]], {}, "for all nodes or for none"),
        (np.broadcast_to(1.0, (2049, 2049)), {}, "at most 2,048 nodes"),
        (pd.DataFrame(GBPS, NAMES, ["a", "b", "d"]), {}, "must name the same nodes"),
        (GBPS, {"nodes": 4}, "cannot change the 3 nodes of cluster.bandwidth_gbps"),
    ],
)
def test_bad_matrices(matrix, keys, message):
    with pytest.raises(sj.InputError, match=message):
        spec(matrix, **keys)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_scalars_and_arrays_are_stored_as_python_numbers(array):
    def config(given):
        scenario = sj.make_scenario(
            load=given(0.5),
            resample=given(False),
            cluster={"nodes": given(4), "nic_gbps": given([2.0, 4.0])},
            workload={"jobs": given(8), "sizes": "lognormal", "gpus": [given(1), given(2)]},
            physics={"pause": given(8.0)},
        )
        policy = sj.make_policy("tiresias", thresholds=given([8.0, 64.0]), count_gpus=given(True))
        run = Comparison(scenario, {"own": policy}, replicas=given(4), seed=given(3))
        return repr(scenario), json.dumps(run.config)

    assert config(array) == config(lambda value: value)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda x: sj.make_scenario(load=x[0, 0]), "load"),
        (lambda x: sj.make_scenario(cluster={"nic_gbps": x[0]}), "cluster.nic_gbps"),
        (spec, "cluster.bandwidth_gbps"),
        (lambda x: sj.make_policy("tiresias", thresholds=x[0]), "tiresias.thresholds"),
    ],
)
def test_a_tracer_gets_a_message(make, key):
    with pytest.raises(sj.InputError, match=f"{key} must be a concrete value"):
        jax.eval_shape(make, GBPS)
