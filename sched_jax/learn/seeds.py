"""Keeps training, validation and reports on different workloads."""

from ..errors import check_count


def training_and_validation(seed: object) -> tuple[int, int]:
    """Both lie far above the seeds that anyone reports on."""
    seed = check_count("seed", seed, 0, 2**30 - 1)
    return 2**31 + seed, 2**31 + 2**30 + seed
