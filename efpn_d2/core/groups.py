"""Groups of things that are linked. SciPy has this, but would be a quarter of the plain install."""

import numpy as np


def linked_groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` things, the lowest that any chain of links from `first` to `second`, or back, reaches."""
    leader = np.arange(count)
    while (leader[first] != leader[second]).any():
        ends = leader[first], leader[second]
        np.minimum.at(leader, np.maximum(*ends), np.minimum(*ends))
        while (leader[leader] != leader).any():
            leader = leader[leader]
    return leader
