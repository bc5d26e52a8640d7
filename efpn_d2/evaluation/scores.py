"""A dataset's scores, as a table and as JSON."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from efpn_d2.core.console import format_table
from efpn_d2.evaluation.average_precision import Curve
from efpn_d2.evaluation.protocols import PROTOCOLS


@dataclass
class Scores:
    """In percent. Classes with no objects are absent.

    Attributes:
        extra: size bands and other summary figures.
        ap_75: for oriented scores, the 11-point AP at IoU 0.75.
        oriented: the scores by polygon IoU, beside these upright ones, where the detections are oriented.
    """

    protocol: str
    ap: dict[str, float]
    ap_all_point: dict[str, float]
    objects: dict[str, int]
    curves: dict[str, Curve]
    extra: dict[str, float | None] = field(default_factory=dict)
    ap_75: dict[str, float] = field(default_factory=dict)
    oriented: "Scores | None" = None

    @property
    def ap_kind(self) -> str:
        if self.ap_75:
            return "oriented, 11-point"
        return "IoU 0.5:0.95" if PROTOCOLS[self.protocol].coco else "11-point"

    def summary(self) -> dict[str, float]:
        means = {"mAP": fmean(self.ap.values()), "mAP_all_point": fmean(self.ap_all_point.values())}
        if self.ap_75:
            means["mAP75"] = fmean(self.ap_75.values())
        return means | {name: value for name, value in self.extra.items() if value is not None}

    def as_results(self) -> dict[str, dict[str, float]]:
        """As a Detectron2 evaluator gives them."""
        tasks = {"bbox": self, "oriented": self.oriented}
        return {
            task: scores.summary() | {f"AP-{name}": value for name, value in scores.ap.items()}
            for task, scores in tasks.items()
            if scores
        }

    def as_json(self) -> dict[str, Any]:
        content = {"format_version": 1, "protocol": self.protocol, **self._figures(), "objects": self.objects}
        return content | ({"oriented": self.oriented._figures()} if self.oriented else {})

    def table(self) -> str:
        columns = {f"AP {self.ap_kind}": self.ap, "AP all-point": self.ap_all_point}
        if turned := self.oriented:
            columns = {f"upright {name}": values for name, values in columns.items()}
            columns |= {
                "oriented AP 11-point": turned.ap,
                "all-point": turned.ap_all_point,
                "at IoU 0.75": turned.ap_75,
            }
        rows = [(name, self.objects[name], *(f"{own[name]:.2f}" for own in columns.values())) for name in self.ap]
        rows.append(("mAP", sum(self.objects.values()), *(f"{fmean(own.values()):.2f}" for own in columns.values())))
        extra = "  ".join(f"{name} {'-' if value is None else f'{value:.2f}'}" for name, value in self.extra.items())
        return f"{format_table((f'class ({self.protocol})', 'objects', *columns), rows)}\n {extra}"

    def _figures(self) -> dict[str, Any]:
        per_class = {"AP": self.ap, "AP_all_point": self.ap_all_point} | ({"AP75": self.ap_75} if self.ap_75 else {})
        return self.summary() | self.extra | per_class
