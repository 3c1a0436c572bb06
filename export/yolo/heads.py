"""The [yolo] sections of a cfg: each head's anchors and α, the classes, and the kind of suppression."""

from .cfg import Section
from .darknet import Architecture
from .reference import GridSensitiveDecode, YoloDetector


def class_count(yolo: Section) -> int:
    return yolo.integer("classes", 20)


def _head(yolo: Section, channels: int, classes: int, height: int, width: int) -> GridSensitiveDecode:
    if class_count(yolo) != classes:
        raise yolo.error(f"differs from the {classes} classes of the last [yolo]", "classes")
    total, sides = yolo.integer("num", 1), yolo.reals("anchors")
    if len(sides) < 2 * total:
        raise yolo.error(f"holds {len(sides)} numbers, and num={total} needs {2 * total}", "anchors")
    mask = yolo.integers("mask") if "mask" in yolo.options else range(total)
    if not all(0 <= index < total for index in mask):
        raise yolo.error(f"names an anchor outside 0 to {total - 1}", "mask")
    if channels != (needed := len(mask) * (5 + classes)):
        raise yolo.error(
            f"has {len(mask)} anchors and {classes} classes, so the convolution before it needs "
            f"filters={needed}, not {channels}"
        )
    anchors = [(sides[2 * index] / width, sides[2 * index + 1] / height) for index in mask]
    return GridSensitiveDecode(anchors, yolo.real("scale_x_y", 1))


def _beta(yolo: Section) -> float | None:
    # Darknet's greedynms ignores beta_nms.
    betas = {"default": None, "greedynms": 0.6, "diounms": yolo.real("beta_nms", 0.6)}
    kind = yolo.text("nms_kind", "default")
    if kind not in betas:
        raise yolo.error(f"is not supported; trifuse has {', '.join(betas)}", "nms_kind")
    return betas[kind]


def assemble_detector(architecture: Architecture) -> YoloDetector:
    """As in Darknet, the last [yolo] sets the classes and the suppression for all."""
    *_, last = architecture.yolos.values()
    _, height, width = architecture.input_extent
    heads = [
        _head(yolo, architecture.extent(index)[0], class_count(last), height, width)
        for index, yolo in architecture.yolos.items()
    ]
    return YoloDetector(architecture.network(), (height, width), heads, _beta(last))
