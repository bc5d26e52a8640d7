"""Clustering box shapes. `sizes` is always (N, 2): widths and heights."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import numpy as np

from efpn_d2.core.errors import require_for_training

MAX_CLUSTERS = 8
_RESTARTS = 10
_BATCH, _STEPS = 1024, 30
_JUDGING_SAMPLE = 20_000  # enough boxes to rank restarts and to place the elbow
# Losses at which the boxes in a cluster are as good as alike, so that no more clusters are wanted.
_ALIKE_RATIOS, _ALIKE_SHAPES = 0.1**2, 0.1
_SHARP_BEND = 1.8  # the slope before an elbow over the slope after it


class Clusters(NamedTuple):
    """The `centres` at the elbow, and the lowest loss found for 1, 2, ... clusters."""

    centres: np.ndarray
    losses: list[float]


def shape_iou(sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(..., N, K): the IoU of each of N sizes with each of (..., K, 2) others when their centres coincide."""
    width, height = sizes[:, None, 0], sizes[:, None, 1]
    other_width, other_height = others[..., None, :, 0], others[..., None, :, 1]
    shared = np.minimum(width, other_width) * np.minimum(height, other_height)
    return shared / (width * height + other_width * other_height - shared)


def cluster_ratios(sizes: np.ndarray, seed: int) -> Clusters:
    """Height over width, as Detectron2 counts it. Logarithms make 1:4 and 4:1 weigh the same."""
    sample = _sample(sizes, np.random.default_rng(seed))
    ratios = np.log(sample[:, 1:] / sample[:, :1])
    fits = [
        _sklearn()
        .MiniBatchKMeans(count, n_init=_RESTARTS, batch_size=_BATCH, reassignment_ratio=0, random_state=seed)
        .fit(ratios)
        for count in _counts(ratios)
    ]
    losses = [fit.inertia_ / len(ratios) for fit in fits]
    return Clusters(np.sort(np.exp(fits[elbow(losses, _ALIKE_RATIOS) - 1].cluster_centers_[:, 0])), losses)


def cluster_shapes(sizes: np.ndarray, seed: int) -> Clusters:
    """Widths and heights under the distance 1 - IoU, from the smallest to the largest."""
    random = np.random.default_rng(seed)
    sample = _sample(sizes, random).astype(np.float32)
    fits = [_iou_kmeans(sample, count, random) for count in _counts(sample)]
    losses = [loss for _, loss in fits]
    centres = fits[elbow(losses, _ALIKE_SHAPES) - 1][0]
    return Clusters(centres[centres.prod(axis=1).argsort()].astype(float), losses)


def elbow(losses: list[float], alike: float) -> int:
    """The cluster count, from the losses for 1, 2, ... clusters.

    Boxes with no groups among them lose loss as a power of the count, which is a straight line on log-log
    axes, and real groups put a sharp bend in it. With no such bend, the elbow is where the logarithm of the
    loss lies furthest below its chord.
    """
    enough = [count for count, loss in enumerate(losses[:MAX_CLUSTERS], start=1) if loss < alike]
    if len(losses) < 4 or enough[:1] == [1]:
        return min([*enough, len(losses)])
    logs, log_counts = np.log(np.maximum(losses, 1e-9)), np.log(np.arange(1, len(losses) + 1))
    before = -np.diff(logs) / np.diff(log_counts)
    after = (logs[:-2] - logs[2:]) / (log_counts[2:] - log_counts[:-2])
    bends = before[:-2] / after[1:].clip(0.1)
    below_chord = np.linspace(logs[0], logs[-1], len(logs)) - logs
    merit = bends if bends.max() > _SHARP_BEND else below_chord[1:MAX_CLUSTERS]
    return min([*enough, 2 + int(merit.argmax())])


def _counts(points: np.ndarray) -> range:
    """Past the most allowed, so that an elbow there can show; but no more than there are distinct points."""
    return range(1, 1 + min(MAX_CLUSTERS + 2, len(np.unique(points.round(3), axis=0))))


def _sample(sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return sizes if len(sizes) <= _JUDGING_SAMPLE else random.choice(sizes, _JUDGING_SAMPLE, replace=False)


def _iou_kmeans(sizes: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, float]:
    """Mini-batch k-means, all restarts at once. Returns the best centres and their mean distance."""
    logs = np.log(sizes)
    seeds = random.integers(2**31, size=_RESTARTS).tolist()
    centres = np.stack([_sklearn().kmeans_plusplus(logs[:4096], count, random_state=seed)[0] for seed in seeds])
    seen = np.zeros((_RESTARTS, count, 1), np.float32)
    for _ in range(_STEPS):
        batch = random.integers(len(sizes), size=_BATCH)
        members = np.eye(count, dtype=np.float32)[shape_iou(sizes[batch], np.exp(centres)).argmax(axis=-1)]
        joined = members.sum(axis=1)[..., None]
        seen = 0.7 * seen + joined  # early, poor assignments fade
        centres += (members.transpose(0, 2, 1) @ logs[batch] - joined * centres) / seen.clip(1e-6)
    losses = 1 - shape_iou(sizes, np.exp(centres)).max(axis=-1).mean(axis=-1)
    return np.exp(centres[losses.argmin()]), float(losses.min())


def _sklearn() -> ModuleType:
    """Imported late, since that takes a second."""
    require_for_training("sklearn")
    return import_module("sklearn.cluster")
