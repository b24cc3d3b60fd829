"""Keeps training, validation and reports on different workloads."""

from ..errors import check_count


def training_and_validation(seed: object) -> tuple[int, int]:
    """Gives the seeds of training and of validation, both far above those of reports."""
    seed = check_count("seed", seed, 0, 2**30 - 1)
    return 2**31 + seed, 2**31 + 2**30 + seed
