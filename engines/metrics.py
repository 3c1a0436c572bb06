"""How far a result is from the reference's. docs/checking.md gives the reasons for each rule."""

import math
from collections.abc import Mapping

import numpy as np

from .detector import Detections
from .files import Array

WRONG = math.inf

TENSOR_TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
# For h_avg, and for the outputs of single steps, in which errors do not average out.
ENCODER_TOLERANCES = {"fp32": (1e-4, 1e-4), "fp16": (5e-3, 5e-2), "int8": (5e-2, 0.5)}
DETECTION_TOLERANCES = {
    "fp32": {"boxes": 1e-4, "scores": 1e-3},
    "fp16": {"boxes": 2e-2, "scores": 0.1},
    "int8": {"boxes": 0.1, "scores": 0.5},
}


def relative_error(actual: Array, expected: Array, *, by_row: bool = False) -> float:
    """The larger of the relative L2 error and the worst element over the peak; of the worst row if `by_row`."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return WRONG
    if np.array_equal(actual, expected):
        return 0.0
    same_infinity = np.isinf(expected) & (actual == expected)
    rows = (-1, expected.shape[-1]) if by_row else (1, -1)
    got, wanted = (
        np.where(same_infinity, 0, each).astype(np.float64).reshape(rows) for each in (actual, expected)
    )
    if expected.dtype.kind != "f" or not (np.isfinite(got).all() and np.isfinite(wanted).all()):
        return WRONG
    tiny = np.finfo(np.float32).tiny
    return max(
        float((np.linalg.norm(got - wanted, order, 1) / np.maximum(np.linalg.norm(wanted, order, 1), tiny)).max())
        for order in (2, np.inf)
    )


def score_gap(
    scores: Array, others: Array | float, tolerances: Mapping[str, float] = DETECTION_TOLERANCES["fp32"]
) -> Array:
    """How far `scores` lie above `others`, relatively. Those fainter than the tolerance count as that large."""
    gap: Array = (scores - others) / np.maximum(np.maximum(scores, others), tolerances["scores"])
    return gap


def detection_errors(
    actual: Detections,
    expected: Detections,
    frame: tuple[int, int],
    score_threshold: float,
    tolerances: Mapping[str, float],
) -> dict[str, float]:
    """The worst box and score errors, with each detection of either side matched to its own on the other.

    A detection whose score is within the tolerance of the threshold may be missing on the other side. If
    `expected` goes on below the threshold, every actual one must be among those, and there must be some.
    """
    errors = {"boxes": 0.0, "scores": 0.0}
    if np.isnan(actual.boxes).any() or np.isnan(actual.scores).any() or (np.diff(actual.scores) > 0).any():
        return dict.fromkeys(errors, WRONG)
    goes_below = bool((expected.scores < score_threshold).any())
    if goes_below and not len(actual):
        return dict.fromkeys(errors, WRONG)
    for one, other in ((expected, actual), (actual, expected)):
        free, lead = np.ones(len(other), bool), score_gap(one.scores, score_threshold, tolerances)
        needed = (
            lead > tolerances["scores"] if one is expected else goes_below | (abs(lead) > tolerances["scores"])
        )
        for index in np.flatnonzero(needed):
            options = np.flatnonzero(free & (other.class_ids == one.class_ids[index]))
            if not len(options):
                return dict.fromkeys(errors, WRONG)
            box = one.boxes[index]
            scale = np.tile(np.maximum(frame, box[2:] - box[:2]), 2)
            gaps = {
                "boxes": (abs(other.boxes[options] - box) / scale).max(axis=1),
                "scores": abs(score_gap(other.scores[options], one.scores[index], tolerances)),
            }
            best = np.argmin(gaps["boxes"] / tolerances["boxes"] + gaps["scores"] / tolerances["scores"])
            free[options[best]] = False
            for name, gap in gaps.items():
                errors[name] = max(errors[name], WRONG if np.isnan(gap[best]) else float(gap[best]))
    return errors
