"""Trains DARS in either of its spaces."""

import jax

from ...learn.goals import Goals
from ...learn.recipe import Recipe
from ...learn.run import TrainArgs, training_and_validation
from ...learn.train import train_policy
from ...scenario.knobs import knobs_of
from .checkpoints import make_dars, space_of, untrained
from .terms.training import train_terms

_UTILITY_SHARE = 0.25


def train_dars(args: TrainArgs) -> None:
    """Trains DARS into a folder, or goes on with the run there.

    An objective or a bandwidth weight that is given stays fixed; otherwise each episode draws one.
    """
    if space_of(args.checkpoint, args.knobs, default="terms") == "terms":
        return train_terms(args)
    recipe = Recipe.of({"utility_share": _UTILITY_SHARE, **args.keys}, args.scenario.scale.time)
    if args.checkpoint is None:
        dars = untrained(args.scenario, args.knobs)
        key = jax.random.key(training_and_validation(args.seed)[0])
        dars = dars.replace(params=dars.initial_params(key))
    else:
        dars = make_dars(args.name, args.scenario, args.checkpoint, args.knobs)  # type: ignore[assignment]
    goals = Goals(
        float(dars.objective.index) if "objective" in args.knobs else recipe.utility_share,
        dars.bandwidth_weight if "bandwidth_weight" in args.knobs else None,
        is_input=True,
    )
    own_parts = [name for name in ("denoiser", "schedule") if getattr(dars, name) is not None]
    header = {"knobs": knobs_of(dars), "own_parts": own_parts}
    return train_policy(args, dars, recipe, goals, args.find_policy(recipe.teacher), header)
