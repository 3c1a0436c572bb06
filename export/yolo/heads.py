"""The [yolo] sections of a cfg: each head's anchors and α, the classes, and the kind of suppression."""

from collections.abc import Sequence

from torch import Tensor, nn

from .cfg import Section
from .darknet import Architecture
from .detector import YoloDetector
from .layers import ACTIVATIONS, Convolutional, Darknet
from .reference import GridSensitiveDecode, joined


def class_count(yolo: Section) -> int:
    return yolo.integer("classes", 20)


def _leave_the_sigmoid_to_the_head(architecture: Architecture, index: int) -> None:
    """With new_coords, Darknet has it in the convolution before, and older cfgs expect it of the head."""
    yolo, before = architecture.yolos[index], architecture.layers[index - 1].module
    readers = [layer for layer in architecture.layers if index - 1 in layer.sources]
    allowed = [ACTIVATIONS["linear"], *([ACTIVATIONS["logistic"]] if len(readers) == 1 else [])]
    if not isinstance(before, Convolutional) or before.activation not in allowed:
        raise yolo.error("needs a logistic or linear convolution of its own before it", "new_coords")
    before.activation = ACTIVATIONS["linear"]


def _head(architecture: Architecture, index: int, classes: int) -> GridSensitiveDecode:
    yolo, (channels, rows, columns) = architecture.yolos[index], architecture.extent(index)
    _, height, width = architecture.input_extent
    if class_count(yolo) != classes:
        raise yolo.error(f"differs from the {classes} classes of the last [yolo]", "classes")
    total, sides = yolo.integer("num", 1), yolo.reals("anchors")
    if len(sides) < 2 * total:
        raise yolo.error(f"holds {len(sides)} numbers, and num={total} needs {2 * total}", "anchors")
    mask = yolo.integers("mask") if "mask" in yolo.options else range(total)
    if not all(0 <= each < total for each in mask):
        raise yolo.error(f"names an anchor outside 0 to {total - 1}", "mask")
    if channels != (needed := len(mask) * (5 + classes)):
        raise yolo.error(
            f"has {len(mask)} anchors and {classes} classes, so the convolution before it needs "
            f"filters={needed}, not {channels}"
        )
    if squared := yolo.integer("new_coords", 0, least=0) > 0:
        _leave_the_sigmoid_to_the_head(architecture, index)
    anchors = [(sides[2 * each], sides[2 * each + 1]) for each in mask]
    return GridSensitiveDecode(anchors, (width / columns, height / rows), yolo.real("scale_x_y", 1), squared)


def _beta(yolo: Section) -> float | None:
    # Darknet's greedynms ignores beta_nms.
    betas = {"default": None, "greedynms": 0.6, "diounms": yolo.real("beta_nms", 0.6)}
    kind = yolo.text("nms_kind", "default")
    if kind not in betas:
        raise yolo.error(f"is not supported; trifuse has {', '.join(betas)}", "nms_kind")
    return betas[kind]


class _WithHeads(nn.Module):
    def __init__(self, darknet: Darknet, heads: Sequence[GridSensitiveDecode]) -> None:
        super().__init__()
        self.darknet, self.heads = darknet, nn.ModuleList(heads)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return joined([decode(head) for decode, head in zip(self.heads, self.darknet(x), strict=True)])


def assemble_detector(architecture: Architecture) -> YoloDetector:
    """As in Darknet, the last [yolo] sets the classes and the suppression for all."""
    *_, last = architecture.yolos.values()
    channels, height, width = architecture.input_extent
    heads = [_head(architecture, index, class_count(last)) for index in architecture.yolos]
    network, fill = _WithHeads(architecture.network(), heads), 0.5 if architecture.letter_box else None
    return YoloDetector(network, (height, width), letterbox=fill, beta=_beta(last), channels=channels).eval()
