"""Cases on which a detector's check can fail, with no photograph at hand.

A trained model finds nothing in a made-up picture at the usual threshold, and two empty results always
agree. So each case lowers the threshold until a chosen number of candidates pass it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...engines.bundle import Case
from ...engines.errors import InputError
from ...engines.manifest import InputSpec
from ...engines.metrics import DETECTION_TOLERANCES, score_gap
from .nms import SLOTS
from .reference import YoloDetector, overlap, ranked_candidates

_MARGIN = 2 * DETECTION_TOLERANCES["scores"]
_IOU_THRESHOLD = 0.45
_NO_SUPPRESSION = 2.0
_FEWEST_WORTH_SUPPRESSING = 8


class _Aim(NamedTuple):
    sides: tuple[int, int]
    candidates: int
    suppress: bool


# Together they reach each size of the graph's suppression matrix. Among many candidates some pair is always
# too close to call, so the crowded cases go without suppression.
_AIMS = {
    "wide": _Aim((361, 640), 48, True),
    "tall": _Aim((523, 290), 200, True),
    "square": _Aim((400, 400), 200, True),
    "small": _Aim((75, 97), 800, False),
    "crowded": _Aim((240, 320), 2000, False),
}


def seeded_picture(height: int, width: int, seed: int) -> Tensor:
    """Clouds with blocks on them, as uint8 [height, width, 3]. No two cells look alike, so scores do not tie."""
    generator = torch.Generator().manual_seed(seed)
    picture = torch.zeros(3, height, width)
    for cells in (3, 9, 27):
        noise = torch.randn(1, 3, cells, cells, generator=generator) / cells**0.5
        picture += functional.interpolate(noise, (height, width), mode="bicubic")[0]
    for top, left, tall, wide in torch.rand(12, 4, generator=generator).tolist():
        rows = slice(int(top * height), int((top + tall / 2) * height))
        columns = slice(int(left * width), int((left + wide / 3) * width))
        picture[:, rows, columns] += torch.randn(3, 1, 1, generator=generator)
    return (torch.sigmoid(picture) * 255).to(torch.uint8).permute(1, 2, 0).contiguous()


def _decided(boxes: Tensor, scores: Tensor, class_ids: Tensor, beta: float | None) -> int:
    """How many of the ranked candidates come before one whose suppression a rounding error could turn."""
    for rank in range(1, len(boxes)):
        rivals = class_ids[:rank] == class_ids[rank]
        excess = (overlap(boxes[rank], boxes[:rank][rivals], beta) - _IOU_THRESHOLD).numpy()
        tied = score_gap(scores[:rank][rivals].numpy(), float(scores[rank])) < _MARGIN
        if ((abs(excess) < 1e-3) | (tied & (excess > 0))).any():
            return rank
    return len(boxes)


def _case(detector: YoloDetector, name: str, aim: _Aim, image: Tensor) -> Case | None:
    boxes, scores = detector.decode(detector.resize(image))
    if scores.isnan().any() or not boxes.isfinite().all():
        raise InputError("the network itself gives NaN or infinity; check that the weights belong to this cfg")
    best = scores.flatten().topk(min(aim.candidates + 1, scores.numel())).values
    threshold, iou_threshold = float(best[-1]), _NO_SUPPRESSION
    if aim.suppress:
        decided = _decided(*ranked_candidates(boxes, scores, threshold), detector.beta)
        if decided >= _FEWEST_WORTH_SUPPRESSING:
            threshold, iou_threshold = float(best[decided]), _IOU_THRESHOLD

    stands_out = score_gap(best[:1].numpy(), threshold)[0] > _MARGIN
    might_overflow = np.count_nonzero(score_gap(scores.numpy(), threshold) > -_MARGIN) > SLOTS
    if not stands_out or might_overflow:
        return None
    inputs = {
        "image": image[None].numpy(),
        "score_threshold": np.array(threshold, np.float32),
        "iou_threshold": np.array(iou_threshold, np.float32),
    }
    outputs = detector.select(image, boxes, scores, threshold, iou_threshold)
    return Case(name, inputs, {key: tensor.numpy() for key, tensor in outputs.items()})


@torch.no_grad()
def detector_cases(detector: YoloDetector, frames: InputSpec) -> list[Case]:
    cases = []
    for seed, (name, aim) in enumerate(_AIMS.items()):
        height, width = np.clip(aim.sides, frames.min[1:3], frames.max[1:3]).tolist()
        cases.append(_case(detector, name, aim, seeded_picture(height, width, seed)))
    if not any(cases):
        raise InputError(
            "the network scores its best boxes alike, so no check of its graph could fail; "
            "are the weights trained?"
        )
    return [case for case in cases if case]
