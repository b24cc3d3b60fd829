"""The tasks of the `interference` mix: which job types meet, in what shares, at what load."""

from dataclasses import dataclass

import numpy as np

from .catalog import shipped

FIRST_TRAINING_TASK = 1000  # tasks below it are held out for evaluation
MAX_TASK = 2**31 - 1
TEST_ONLY = ("resnet18_b64", "resnet50_b32", "transformer_b64", "lm_b20", "lm_b80")
_TYPES, _TEST_ONLY_TYPES = 8, 3  # job types in a task; held-out ones in a test task
_EVENNESS = 4.0  # of the Dirichlet law of their shares
_LOADS = (0.4, 0.55)


@dataclass(frozen=True)
class Task:
    shares: dict[str, float]  # by job type
    load: float


def task(number: int) -> Task:
    random = np.random.RandomState(number)  # the one generator whose stream NumPy never changes
    common = [name for name in shipped()["slowdowns"] if name not in TEST_ONLY]
    unseen = _TEST_ONLY_TYPES if number < FIRST_TRAINING_TASK else 0
    types = [
        *random.choice(TEST_ONLY, unseen, replace=False).tolist(),
        *random.choice(common, _TYPES - unseen, replace=False).tolist(),
    ]
    shares = random.dirichlet(np.full(_TYPES, _EVENNESS)).tolist()
    return Task(dict(zip(types, shares, strict=True)), round(random.uniform(*_LOADS), 2))
