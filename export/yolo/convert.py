"""A Darknet cfg and its weights as a detector bundle."""

from pathlib import Path

from ...engines.errors import InputError, reading
from ...engines.manifest import InputSpec, Site
from ...engines.metrics import DETECTION_TOLERANCES
from ...plugins import GREEDY_NMS, GRID_SENSITIVE_DECODE
from ..draft import Draft
from ..options import Options
from .cases import detector_cases
from .cfg import Section, read_sections
from .darknet import read_architecture
from .graph import detector_graph
from .heads import assemble_detector, class_count
from .reference import YoloDetector
from .weights import load_weights

_FRAMES = ((1, 1, 1, 3), (1, 720, 1280, 3), (1, 12288, 12288, 3))
_THRESHOLDS = {"score_threshold": 0.25, "iou_threshold": 0.45}  # Darknet's


def _input_specs(options: Options) -> list[InputSpec]:
    frames = options.dynamic.get("image", _FRAMES)
    if options.dynamic.keys() - {"image"} or any(len(shape) != 4 or shape[::3] != (1, 3) for shape in frames):
        raise InputError("a detector's --dynamic is image=MIN:OPT:MAX, each as 1xHEIGHTxWIDTHx3")
    thresholds = [InputSpec(name, "float32", (), (), (), default) for name, default in _THRESHOLDS.items()]
    return [InputSpec("image", "uint8", *frames), *thresholds]


def _labels(path: Path, classes: int) -> tuple[str, ...]:
    with reading(path, "UTF-8 text with one class name a line"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    labels = tuple(line.strip() for line in lines if line.strip())
    if len(labels) != classes:
        raise InputError(f"{path}: names {len(labels)} classes, and the cfg has {classes}; give --names")
    return labels


def read_detector(cfg: Path, weights: Path | None) -> tuple[YoloDetector, list[Section]]:
    """The PyTorch reference, and the [yolo] section of each of its heads."""
    architecture = read_architecture(read_sections(cfg))
    if not architecture.yolos:
        raise InputError(f"{cfg}: has no [yolo] section; it is incomplete, or not a detector")
    detector = assemble_detector(architecture)
    if weights is None:
        raise InputError(f"{cfg}: a Darknet cfg needs its --weights")
    load_weights(detector.network, weights)
    return detector, list(architecture.yolos.values())


def convert_darknet(path: Path, options: Options) -> Draft:
    options.allow_only("weights", "names", "dynamic", source="a Darknet cfg")
    specs = _input_specs(options)
    detector, yolos = read_detector(path, options.weights)
    names = options.names or path.with_suffix(".names")
    labels = _labels(names, class_count(yolos[-1])) if options.names or names.exists() else None

    sites = [
        Site(GRID_SENSITIVE_DECODE.name, f"line {yolo.line}, alpha {head.alpha:g}")
        for yolo, head in zip(yolos, detector.heads, strict=True)
    ]
    sites.append(Site(GREEDY_NMS.name, f"line {yolos[-1].line}, {yolos[-1].text('nms_kind', 'default')}"))
    cases = detector_cases(detector, specs[0])
    return Draft("detector", detector_graph(detector, specs), specs, cases, sites, DETECTION_TOLERANCES, labels)
