"""Grid Sensitive decoding (YOLOv4, arXiv:2004.10934; PP-YOLO, arXiv:2007.12099) and Darknet's steps around it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class GridSensitiveDecode:
    """x = s·(g + α·σ(p) − (α − 1)/2) and w = anchor·exp(t). Anchors and boxes are fractions of the picture."""

    anchors: Sequence[tuple[float, float]]
    alpha: float

    def __call__(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, anchors·(5 + classes), rows, columns] → boxes [batch, n, 4], scores [batch, n, classes]."""
        rows, columns = head.shape[2:]
        head = head.permute(0, 2, 3, 1).unflatten(3, (len(self.anchors), -1))
        p, t, objectness, class_logits = head[..., :2], head[..., 2:4], head[..., 4:5], head[..., 5:]

        g = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), dim=2)
        s = 1 / torch.tensor([columns, rows])
        centre = s * (g.unsqueeze(2) + self.alpha * torch.sigmoid(p) - (self.alpha - 1) / 2)
        sides = torch.tensor(self.anchors) * torch.exp(t)

        boxes = torch.cat([centre - sides / 2, centre + sides / 2], dim=4)
        scores = torch.sigmoid(objectness) * torch.sigmoid(class_logits)
        return boxes.flatten(1, 3), scores.flatten(1, 3)


def overlap(box: Tensor, others: Tensor, beta: float | None) -> Tensor:
    """IoU of box [4] with others [n, 4], less (d²/c²)^beta if there is a beta.

    d is the distance of the centres, and c the diagonal of the box that encloses both.
    """
    low, high, other_low, other_high = box[:2], box[2:], others[:, :2], others[:, 2:]
    intersection = (torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0).prod(1)
    iou = intersection / ((high - low).prod() + (other_high - other_low).prod(1) - intersection)
    if beta is None:
        return iou
    d2 = ((low + high) / 2 - (other_low + other_high) / 2).square().sum(1)
    c2 = (torch.maximum(high, other_high) - torch.minimum(low, other_low)).square().sum(1)
    penalised: Tensor = iou - (d2 / c2) ** beta
    return penalised


def ranked_candidates(boxes: Tensor, scores: Tensor, score_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The box, score and class of each of scores [n, classes] above the threshold, best first."""
    index, class_ids = torch.nonzero(scores > score_threshold, as_tuple=True)
    ranked, order = scores[index, class_ids].sort(descending=True, stable=True)
    return boxes[index[order]], ranked, class_ids[order]


def greedy_nms(boxes: Tensor, class_ids: Tensor, iou_threshold: float, beta: float | None) -> Tensor:
    """Which of the ranked candidates stay when each that stays suppresses the weaker ones of its class."""
    keep = torch.ones(len(boxes), dtype=torch.bool)
    for rank in range(len(boxes)):
        if keep[rank]:
            weaker = slice(rank + 1, None)
            too_close = overlap(boxes[rank], boxes[weaker], beta) > iou_threshold
            keep[weaker] &= ~(too_close & (class_ids[weaker] == class_ids[rank]))
    return keep


class YoloDetector(nn.Module):
    """`network` maps RGB [1, 3, *input_size] in 0..1 to one tensor for each of `heads`."""

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int],
        heads: Sequence[GridSensitiveDecode],
        beta: float | None,
    ) -> None:
        super().__init__()
        self.network = network
        self.input_size = input_size
        self.heads = heads
        self.beta = beta

    def resize(self, image: Tensor) -> Tensor:
        """uint8 [height, width, 3] → the network's input."""
        frame = image.permute(2, 0, 1).unsqueeze(0) / 255
        resized: Tensor = functional.interpolate(frame, self.input_size, mode="bilinear", align_corners=True)
        return resized

    def decode(self, resized: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input → boxes [n, 4] and scores [n, classes] of all heads."""
        decoded = [decode(head) for decode, head in zip(self.heads, self.network(resized), strict=True)]
        boxes, scores = (torch.cat(parts, dim=1)[0] for parts in zip(*decoded, strict=True))
        return boxes, scores

    def select(
        self, image: Tensor, boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float
    ) -> dict[str, Tensor]:
        """The detections among decoded boxes, best first, in the image's pixels."""
        boxes, scores, class_ids = ranked_candidates(boxes, scores, score_threshold)
        keep = greedy_nms(boxes, class_ids, iou_threshold, self.beta)
        height, width = image.shape[:2]
        pixels = torch.tensor([width, height, width, height])
        return {"boxes": boxes[keep] * pixels, "scores": scores[keep], "class_ids": class_ids[keep]}

    def forward(self, image: Tensor, score_threshold: float, iou_threshold: float) -> dict[str, Tensor]:
        return self.select(image, *self.decode(self.resize(image)), score_threshold, iou_threshold)
