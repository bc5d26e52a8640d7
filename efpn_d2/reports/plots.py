"""Precision-recall curves, the confusion matrix and the losses, as pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from efpn_d2.core.outputs import Sources
from efpn_d2.evaluation.scores import Scores
from efpn_d2.reports.drawing import class_color, escape_dollars, figure


def plot_precision_recall(scores: Scores, path: Path, sources: Sources = ()) -> None:
    """Of the oriented scores, where there are any."""
    scores = scores.oriented or scores
    with figure(path, 8, 5, sources) as canvas:
        axes = canvas.subplots()
        grid = np.linspace(0, 1, 501)
        for index, (name, curve) in enumerate(scores.curves.items()):
            precision = curve.precision_at(grid)
            axes.plot(
                grid, precision, color=class_color(index), label=f"{scores.ap[name]:5.1f}  {escape_dollars(name)}"
            )
        title = f"mAP {scores.summary()['mAP']:.2f} ({scores.ap_kind}); curves at IoU 0.5"
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.01), title=title)
        canvas.legend(loc="outside right upper", frameon=False, ncols=1 + len(scores.curves) // 25)


def plot_confusion(matrix: np.ndarray, classes: Sequence[str], path: Path, sources: Sources = ()) -> None:
    names = [*map(escape_dollars, classes), "background"]
    side = min(4 + 0.35 * len(names), 24)
    with figure(path, side, side, sources) as canvas:
        axes = canvas.subplots()
        shares = matrix / matrix.sum(axis=1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*matrix.nonzero()):
            color = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=color, size=8)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="detected", ylabel="true", title="Detections at the score thresholds")


def plot_losses(records: Sequence[Mapping[str, float]], path: Path, sources: Sources = ()) -> None:
    """`records` are lines of metrics.json."""
    with figure(path, 8, 5, sources) as canvas:
        axes = canvas.subplots()
        steps = [record["iteration"] for record in records]
        for name in (name for name in records[-1] if "loss" in name):
            axes.plot(steps, [record.get(name, np.nan) for record in records], label=name)
        axes.set(xlabel="step", ylabel="loss", yscale="log")
        axes.legend(frameon=False)
