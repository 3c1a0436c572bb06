"""Grid Sensitive decoding (YOLOv4, arXiv:2004.10934; PP-YOLO, arXiv:2007.12099), as a head for any backbone."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

Pair = tuple[float, float]  # x and y, or width and height
Convention = Literal["yolov4", "yolov5", "yolov7", "pp-yolo"]

_ALPHAS = {"yolov4": 1.05, "yolov5": 2.0, "yolov7": 2.0, "pp-yolo": 1.05}


class GridSensitiveDecode(nn.Module):
    """x = stride·(g + α·σ(p) − (α − 1)/2), and w = anchor·exp(t) or, if `squared`, anchor·(2·σ(t))². In pixels."""

    def __init__(self, anchors: Sequence[Pair], stride: float | Pair, alpha: float, squared: bool = False) -> None:
        super().__init__()
        self.anchors = [(float(width), float(height)) for width, height in anchors]
        self.stride = torch.tensor(stride).expand(2).tolist()
        self.alpha, self.squared = alpha, squared

    def forward(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, anchors·(5 + classes), rows, columns] → boxes [batch, n, 4], scores [batch, n, classes]."""
        if head.ndim != 4 or head.shape[1] % len(self.anchors) or head.shape[1] < 6 * len(self.anchors):
            raise ValueError(
                f"expected batch x {len(self.anchors)}·(5 + classes) x rows x columns, got {tuple(head.shape)}"
            )
        return self.decode(head)

    def decode(self, head: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = head.shape[2:]
        head = head.permute(0, 2, 3, 1).unflatten(3, (len(self.anchors), -1))
        p, t, objectness, class_logits = head[..., :2], head[..., 2:4], head[..., 4:5], head[..., 5:]

        g = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), dim=2).to(head)
        centre = head.new_tensor(self.stride) * (
            g.unsqueeze(2) + self.alpha * torch.sigmoid(p) - (self.alpha - 1) / 2
        )
        sides = head.new_tensor(self.anchors) * ((2 * torch.sigmoid(t)) ** 2 if self.squared else torch.exp(t))

        boxes = torch.cat([centre - sides / 2, centre + sides / 2], dim=4)
        scores = torch.sigmoid(objectness) * torch.sigmoid(class_logits)
        return boxes.flatten(1, 3), scores.flatten(1, 3)


def joined(decoded: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    boxes, scores = (torch.cat(parts, dim=1) for parts in zip(*decoded, strict=True))
    return boxes, scores


class GridSensitiveHead(nn.Module):
    """The raw maps of all levels → boxes [batch, n, 4] as x1, y1, x2, y2, and scores [batch, n, classes].

    `anchors` has each level's widths and heights, in the input's pixels like the boxes. YOLOv5 and v7 square
    their sizes and score only a box's best class. PP-YOLO clips boxes to the input; with `iou_aware`, its
    factor, each map starts with one IoU channel for each anchor. `alpha` replaces the convention's own.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[Pair]],
        strides: Sequence[float],
        convention: Convention = "yolov4",
        *,
        alpha: float | Sequence[float] | None = None,
        iou_aware: float | None = None,
        clip: bool | None = None,
    ) -> None:
        super().__init__()
        if convention not in _ALPHAS:
            raise ValueError(f"convention: expected one of {', '.join(_ALPHAS)}, got {convention!r}")
        alpha = _ALPHAS[convention] if alpha is None else alpha
        alphas = alpha if isinstance(alpha, Sequence) else [alpha] * len(strides)
        self.best_only = squared = convention in ("yolov5", "yolov7")
        self.iou_aware, self.clip = iou_aware, convention == "pp-yolo" if clip is None else clip
        self.counts, self.stride = [len(each) for each in anchors], strides[0]
        self.levels = nn.ModuleList(
            GridSensitiveDecode(*level, squared) for level in zip(anchors, strides, alphas, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        levels = zip(self.levels, maps, self.counts, strict=True)
        boxes, scores = joined([decode(self._with_iou(head, count)) for decode, head, count in levels])
        if self.best_only:
            scores = scores * (
                torch.arange(scores.shape[2], device=scores.device) == scores.argmax(2, keepdim=True)
            )
        if self.clip:
            sides = [boxes[..., axis].clamp(0, maps[0].shape[3 - axis % 2] * self.stride - 1) for axis in range(4)]
            boxes = torch.stack(sides, dim=2)
        return boxes, scores

    def _with_iou(self, head: Tensor, anchors: int) -> Tensor:
        """The map with objectness^(1 − f)·IoU^f in the place of objectness."""
        if self.iou_aware is None:
            return head
        iou, head = head[:, :anchors, None], head[:, anchors:].unflatten(1, (anchors, -1))
        both = torch.sigmoid(head[:, :, 4:5]) ** (1 - self.iou_aware) * torch.sigmoid(iou) ** self.iou_aware
        return torch.cat([head[:, :, :4], torch.logit(both, 1e-7), head[:, :, 5:]], dim=2).flatten(1, 2)
