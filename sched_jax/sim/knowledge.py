"""What stands between the truth and a policy."""

from typing import TYPE_CHECKING, Any

from ..ops.pytree import PyTreeNode
from .interface import Observation

if TYPE_CHECKING:
    from .state import State, World


class Knowledge(PyTreeNode):
    """The oracle, which hides nothing. Estimators override all three methods."""

    def init(self, world: "World", state: "State") -> Any:
        """Beliefs about an empty cluster; they are resized with the window, like a memory."""
        return ()

    def learn(self, world: "World", state: "State") -> Any:
        """The beliefs, given what has become observable since the last decision."""
        return state.beliefs

    def show(self, state: "State", truth: Observation) -> Observation:
        return truth
