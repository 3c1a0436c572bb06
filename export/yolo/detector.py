"""The steps around a detector's network, as Darknet takes them: the reference from a frame to its detections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

# OpenCV's grey, with which Darknet reads a picture for one channel. Sums of these are exact in fp32.
LUMA = (9798 / 32768, 19235 / 32768, 3735 / 32768)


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
        if keep[rank] and iou_threshold < 1:
            weaker = slice(rank + 1, None)
            too_close = overlap(boxes[rank], boxes[weaker], beta) > iou_threshold
            keep[weaker] &= ~(too_close & (class_ids[weaker] == class_ids[rank]))
    return keep


class YoloDetector(nn.Module):
    """`network` maps [batch, channels, *input_size] in 0..1 to boxes and scores, as a `GridSensitiveHead` does.

    With `letterbox`, a frame keeps its proportions, and that value from 0 to 1 fills the rest. `beta` is the
    exponent of the distance penalty in suppression, if there is one.
    """

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int],
        *,
        letterbox: float | None = None,
        beta: float | None = None,
        channels: int = 3,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if channels not in (1, 3) or not 0 <= (letterbox or 0) <= 1 or isinstance(letterbox, bool):
            raise ValueError(
                f"expected 1 or 3 channels and a letterbox from 0 to 1, got {channels} and {letterbox}"
            )
        self.network, self.input_size, self.channels = network, input_size, channels
        self.letterbox, self.beta, self.names = letterbox, beta, names

    def fitted_size(self, image: Tensor) -> tuple[int, int]:
        (height, width), (tall, wide) = self.input_size, image.shape[:2]
        if self.letterbox is None:
            return height, width
        return max(min(height, tall * width // wide), 1), max(min(width, wide * height // tall), 1)

    def resize(self, image: Tensor) -> Tensor:
        """uint8 [height, width, 3] → the network's input."""
        frame = image if self.channels == 3 else (image.float() @ torch.tensor(LUMA) + 0.5).floor().unsqueeze(2)
        fitted = self.fitted_size(image)
        frame = functional.interpolate(
            frame.permute(2, 0, 1)[None] / 255, fitted, mode="bilinear", align_corners=True
        )
        rows, columns = (whole - part for whole, part in zip(self.input_size, fitted, strict=True))
        margins = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        return functional.pad(frame, margins, value=self.letterbox)

    def decode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Every box [n, 4], in fractions of the frame, and its scores [n, classes]."""
        boxes, scores = self.network(self.resize(image))
        whole, fitted = (
            torch.tensor(size[::-1] * 2) for size in (tuple(self.input_size), self.fitted_size(image))
        )
        # Darknet takes off half the margin, although it put the frame at that rounded down.
        return (boxes[0] - (whole - fitted) / 2) / fitted, scores[0]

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
        return self.select(image, *self.decode(image), score_threshold, iou_threshold)
