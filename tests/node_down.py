"""An effect as a user writes it: one file, with public names alone."""

import jax.numpy as jnp

import sched_jax as sj


class NodeDown(sj.Effect):
    """Takes the first `nodes` nodes down for an hour, and measures how they are used."""

    nodes: int = 1
    start: float = 600.0

    def init(self, seen, key):
        return {"events": 0, "hit": 0, "used_while_down": 0.0, "used_after": 0.0}

    def next_event(self, memory, seen):
        later = jnp.where(memory["events"] == 1, self.start + 3600, jnp.inf)
        return jnp.where(memory["events"] == 0, self.start, later)

    def on_event(self, memory, seen, key):
        return memory | {"events": memory["events"] + 1, "hit": memory["hit"] + self.tasks(seen)}

    def available(self, memory, seen):
        return (memory["events"] != 1) | (jnp.arange(seen.cluster.num_nodes) >= self.nodes)

    def accrue(self, memory, seen, seconds):
        used = self.tasks(seen) * seconds
        return memory | {
            "used_while_down": memory["used_while_down"] + (memory["events"] == 1) * used,
            "used_after": memory["used_after"] + (memory["events"] == 2) * used,
        }

    def metrics(self, memory):
        return {name: memory[name] for name in ("hit", "used_while_down", "used_after")}

    def tasks(self, seen):
        by_node = (seen.gpu_job >= 0).sum(axis=1)
        if seen.servers is not None:
            by_node += (seen.servers.server_job >= 0).sum(axis=1)
        return jnp.where(jnp.arange(len(by_node)) < self.nodes, by_node, 0).sum()
