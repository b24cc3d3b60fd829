"""Draws one decision of DARS, in either of its spaces."""

from typing import TYPE_CHECKING

from ...errors import InputError
from ...scenario.building import make_scenario
from ...scenario.presets import Scenario
from ...sim.interface import Policy
from .allocation.picture import draw_allocations, revealing_steps
from .allocation.policy import AllocationDars
from .terms.denoising import denoising_steps, draw_strip
from .terms.policy import Dars

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_denoising(policy: Policy, scenario: Scenario | str = "pollux", seed: int = 0) -> "Figure":
    """Draws one decision of a `dars` policy, step by step from noise to the allocation.

    Args:
        policy: A `dars` policy of either space. For `terms`, its sampler is `ddim` or `ddpm`.
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        seed: Sets the jobs and the noise.

    Returns:
        A Matplotlib figure.
    """
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    if isinstance(policy, AllocationDars):
        return draw_allocations(revealing_steps(scenario, policy, seed))
    if not isinstance(policy, Dars) or policy.sampler == "gaussian":
        raise InputError("plot_denoising takes a dars policy, whose sampler is not gaussian")
    return draw_strip(denoising_steps(scenario, policy, seed))
