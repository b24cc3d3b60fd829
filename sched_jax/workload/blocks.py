"""How evenly a model's parameter blocks load its servers, by MXNet's rule and by Optimus's."""

import numpy as np

_BLOCKS = 157  # assumed, as is the lognormal spread of their sizes
_SPREAD = 2.0
_MXNET_SLICES_ABOVE = 1e6  # parameters
_TRIALS = 16


def by_default(blocks: np.ndarray, servers: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the servers' loads under MXNet's rule: slice large blocks, scatter the rest."""
    small = blocks[blocks <= _MXNET_SLICES_ABOVE]
    loads = np.bincount(rng.integers(servers, size=len(small)), small, servers)
    return np.asarray(loads + (blocks.sum() - small.sum()) / servers)


def balanced(blocks: np.ndarray, servers: int) -> np.ndarray:
    """Returns the servers' loads under Optimus's rule, which takes the largest block first.

    Slices of large blocks go to the least loaded server, medium blocks to the best fit, and tiny
    ones to the server with the fewest requests.
    """
    even = blocks.sum() / servers
    loads, requests = np.zeros(servers), np.zeros(servers)
    for block in np.sort(blocks)[::-1]:
        for piece in np.diff(np.append(np.arange(0, block, even), block)):
            room = even - loads
            if block < 0.01 * even:
                server = requests.argmin()
            elif block <= even and (room >= piece).any():
                server = np.where(room >= piece, room, np.inf).argmin()
            else:
                server = loads.argmin()
            loads[server] += piece
            requests[server] += 1
    return loads


def imbalances(parameters: float, most_servers: int) -> dict[str, list[float]]:
    """Returns the busiest server's load over the mean, averaged over random models of this size."""
    rng = np.random.default_rng(0)
    ratios = np.zeros((2, most_servers))
    for _ in range(_TRIALS):
        blocks = rng.lognormal(0, _SPREAD, _BLOCKS)
        blocks *= parameters / blocks.sum()
        for servers in range(1, most_servers + 1):
            both = (by_default(blocks, servers, rng), balanced(blocks, servers))
            ratios[:, servers - 1] += [loads.max() / loads.mean() / _TRIALS for loads in both]
    return dict(
        zip(["default_imbalance", "balanced_imbalance"], ratios.round(3).tolist(), strict=True)
    )
