"""The meta-learning scheduler. Only its placer is learned."""

from jaxtyping import PRNGKeyArray

from ...policies.priority import Priority, Rule
from ...policies.queue import Queue
from ...policies.waterfill import Waterfill
from ...sim.interface import Decision, Observation


class Meta(Waterfill):
    """Starts rigid jobs in order of arrival as they fit, and sizes elastic ones by `waterfill`."""

    def decide(
        self, memory: Queue, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Queue, Decision]:
        if observation.scaling.shape[1] > 1:
            return super().decide(memory, observation, key)
        in_order = Priority(Rule.named("arrival"), placer=self.placer).replace(
            migrations=self.migrations, migration_cost=self.migration_cost
        )
        return in_order.decide(memory, observation, key)
