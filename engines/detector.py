"""A loaded detector: a frame in, boxes out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .device_arrays import DeviceArray, device_array
from .errors import InputError
from .files import Array, Arrays
from .manifest import format_shape
from .model import Model


@dataclass(frozen=True)
class Detections:
    """Best first. Boxes [n, 4] are x1, y1, x2, y2 in the frame's pixels, not clipped to it."""

    boxes: Array
    scores: Array
    class_ids: Array

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def from_slots(cls, outputs: Arrays) -> "Detections":
        """The first frame of the graph's fixed-shape outputs."""
        count, candidates, slots = outputs["count"][0], outputs["candidates"][0], outputs["scores"].shape[1]
        if candidates > slots:
            raise InputError(
                f"{candidates} candidates score above the threshold, and the graph holds {slots}; "
                "raise the score threshold"
            )
        return cls(*(outputs[name][0, :count].copy() for name in ("boxes", "scores", "class_ids")))


class Detector(Model):
    _validated_by_value = ("score_threshold", "iou_threshold")

    def detect(
        self,
        image: Any,
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
        *,
        stream: Any = None,
    ) -> Detections:
        """Detect in an RGB uint8 frame [height, width, 3]. The thresholds default to Darknet's.

        On TensorRT the frame may be a device array, which `stream` may still be writing.
        """
        frame = device_array(image, "the frame") or np.asarray(image)
        if len(frame.shape) != 3:
            raise InputError(f"expected an RGB frame, height x width x 3, got {format_shape(frame.shape)}")
        batch = replace(frame, shape=(1, *frame.shape)) if isinstance(frame, DeviceArray) else frame[None]
        inputs = {"image": batch, "score_threshold": score_threshold, "iou_threshold": iou_threshold}
        return Detections.from_slots(self.run(inputs, stream=stream))

    def label(self, class_id: int) -> str:
        """The class's name, or its number if the bundle has no names."""
        return self.manifest.labels[class_id] if self.manifest.labels else str(class_id)

    def _validate(self, inputs: Mapping[str, Any]) -> None:
        for name in self._validated_by_value:
            if not 0 <= float(inputs[name]) <= 1:
                raise InputError(f"{name} must be from 0 to 1, got {inputs[name]:g}")
