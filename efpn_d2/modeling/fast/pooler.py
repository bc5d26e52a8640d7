"""RoIAlign that is fast on a CPU.

R: RoIs.  B: output bins along one side.  T: taps along one axis of a bin, two for each sampling point.  C: channels.
"""

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels, convert_boxes_to_pooler_format
from detectron2.structures import Boxes
from torch import Tensor

from efpn_d2.modeling.fast.cells import CellTable, weighted_rows


class AlignedPooler(ROIPooler):
    """Detectron2's pooler with ROIAlignV2.

    torchvision's CPU kernel uses one core and wants channels first. Each output bin is a weighted sum of
    cells, so on a CPU one parallel lookup over all levels replaces it.
    """

    def __init__(
        self,
        *,
        output_size: int,
        strides: list[int],
        sampling_ratio: int,
        canonical_size: int,
        canonical_level: int = 4,
    ) -> None:
        scales = [1 / stride for stride in strides]
        super().__init__(output_size, scales, sampling_ratio, "ROIAlignV2", canonical_size, canonical_level)
        self.scales = scales
        self.sampling_ratio = sampling_ratio
        self.traces_as_lookup = False  # an exported graph gains by it only where the cells are bytes

    @classmethod
    def replacing(cls, stock: ROIPooler) -> "AlignedPooler | None":
        """One that gives what `stock` does; None if that is not a square ROIAlignV2."""
        first = stock.level_poolers[0]
        if not (isinstance(first, ROIAlign) and first.aligned and len(set(stock.output_size)) == 1):
            return None
        return cls(
            output_size=stock.output_size[0],
            strides=[round(1 / level.spatial_scale) for level in stock.level_poolers],
            sampling_ratio=first.sampling_ratio,
            canonical_size=stock.canonical_box_size,
            canonical_level=stock.canonical_level,
        )

    def forward(self, levels: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """(R, C, B, B), from the pyramid's levels and each image's boxes."""
        if levels[0].is_cuda or not self.sampling_ratio or (torch.jit.is_tracing() and not self.traces_as_lookup):
            # Under autocast the kernel would round the boxes to the features' type.
            with torch.autocast(levels[0].device.type, enabled=False):
                return super().forward([level.float() for level in levels], boxes)

        table = CellTable(levels)
        rois = convert_boxes_to_pooler_format(boxes)
        level = assign_boxes_to_levels(
            boxes, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        image, corners = rois[:, 0].long(), rois[:, 1:]  # (R,), (R, 4)
        in_cells = corners * rois.new_tensor(self.scales)[level, None] - 0.5
        x0, y0, x1, y1 = in_cells.unbind(1)
        y, y_weights = self._taps(y0, y1, table.heights[level])  # (R, B, T)
        x, x_weights = self._taps(x0, x1, table.widths[level])  # (R, B, T)
        row_starts = table.first_row(image, level)[:, None, None] + y * table.widths[level, None, None]

        # Every pair of a tap down and a tap across: (R, B down, B across, T down, T across).
        rows = row_starts.int()[:, :, None, :, None] + x.int()[:, None, :, None, :]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        per_bin = (2 * self.sampling_ratio) ** 2
        bins = weighted_rows(table.rows, rows.reshape(-1, per_bin), weights.reshape(-1, per_bin))
        return bins.reshape(-1, *self.output_size, table.rows.shape[1]).permute(0, 3, 1, 2)

    def _taps(self, start: Tensor, end: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis, the cells that each bin of each RoI reads and their weights: both (R, B, T)."""
        bins, per_bin = self.output_size[0], self.sampling_ratio
        steps = (torch.arange(bins * per_bin, device=start.device) + 0.5) / (bins * per_bin)
        position = start[:, None] + (end - start)[:, None] * steps  # (R, B · T / 2)
        last = size[:, None] - 1
        share = ((position >= -1) & (position <= last + 1)) / per_bin
        position = position.clamp(min=0).minimum(last)
        below = position.long()
        fraction = position - below
        cells = torch.stack([below, (below + 1).minimum(last)], dim=-1)
        weights = torch.stack([(1 - fraction) * share, fraction * share], dim=-1)
        return cells.reshape(-1, bins, 2 * per_bin), weights.reshape(-1, bins, 2 * per_bin)
