"""Whole detectors: frames that are fitted in other ways, batches, our head on a backbone, lower precision."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from support import data, relative_l2, replace_graph, with_weight_changed
from trifuse.engines import Detector, InputError, build, load
from trifuse.engines.bundle import Bundle
from trifuse.engines.graphs import portable_graph
from trifuse.engines.pictures import read_picture
from trifuse.engines.runtime import OnnxRuntime
from trifuse.export import export
from trifuse.export.yolo import GridSensitiveHead, YoloDetector
from trifuse.export.yolo.cases import seeded_picture
from trifuse.tools import check
from trifuse.tools.samples import small_detector_cfg, with_seeded_weights, write_darknet_weights

ANCHORS = [[(10, 14), (23, 27)], [(37, 58)]]


class Corner(nn.Module):
    """One box, on the first pixel of its input that is not the fill."""

    def forward(self, x):
        top, left = (x[0, 0] != 0.5).nonzero()[0].tolist()
        return torch.tensor([[[left, top, left + 1.0, top + 1.0]]]), torch.ones(1, 1, 1)


def test_a_letterbox_is_floored_and_undone_as_in_darknet():
    detector = YoloDetector(Corner(), (10, 12), letterbox=0.5)
    frame = torch.zeros(26, 60, 3, dtype=torch.uint8)
    assert detector.fitted_size(frame) == (5, 12)
    # The frame starts at row 2, and 2.5 rows are taken off.
    assert detector(frame, 0.25, 0.45)["boxes"][0].tolist() == pytest.approx([0, -2.6, 5, 2.6])


def test_grey_is_opencvs():
    import cv2

    frame = seeded_picture(10, 12, 0)
    grey = YoloDetector(Corner(), (10, 12), channels=1).resize(frame)[0, 0] * 255
    assert abs(grey.numpy() - cv2.cvtColor(frame.numpy(), cv2.COLOR_RGB2GRAY)).max() < 1e-3


def test_grey_letterboxed_batches_with_new_coords(tmp_path):
    text = small_detector_cfg(96, 64, 3).replace("channels=3", "channels=1\nletter_box=1")
    (tmp_path / "m.cfg").write_text(text.replace("linear\n[yolo]", "logistic\n[yolo]\nnew_coords=1"))
    weights, frames = write_darknet_weights(tmp_path / "m.cfg", tmp_path / "w"), "1x1x1x3:2x90x90x3:3x700x700x3"
    bundle = export(tmp_path / "m.cfg", tmp_path / "b", weights=weights, dynamic={"image": frames}).path
    model = load(bundle)
    pictures = [seeded_picture(*size, seed).numpy() for seed, size in enumerate([(50, 70)] * 4 + [(1, 600)])]
    together = model.detect_batch(pictures, 0.06)
    for picture, found in zip(pictures, together, strict=True):
        assert relative_l2(found.boxes, model.detect(picture, 0.06).boxes) < 1e-5
    assert build(bundle).size > 0


def test_the_conventions_by_hand():
    logits = torch.tensor([np.log(3), 0, np.log(3), 0, 0, np.log(4), 0]).float().view(1, 7, 1, 1)

    def decoded(convention, head=logits, **options):
        boxes, scores = GridSensitiveHead([[(4, 2)]], [8], convention, **options)([head])
        return [*boxes.flatten().tolist(), *scores.flatten().tolist()]

    assert decoded("yolov4") == pytest.approx([0.1, 3, 12.1, 5, 0.4, 0.25], abs=1e-5)
    assert decoded("yolov5") == pytest.approx([3.5, 3, 12.5, 5, 0.4, 0], abs=1e-5)
    with_iou, confidence = torch.cat([logits[:, :1], logits], 1), 0.5**0.6 * 0.75**0.4
    expected = [0.1, 3, 7, 5, 0.8 * confidence, 0.5 * confidence]
    assert decoded("pp-yolo", with_iou, iou_aware=0.4) == pytest.approx(expected, abs=1e-5)


class Network(nn.Module):
    def __init__(self, convention, **options):
        super().__init__()
        width = 8 + ("iou_aware" in options)
        self.fine, self.coarse = nn.Conv2d(3, 2 * width, 8, 8), nn.Conv2d(3, width, 16, 16)
        self.head = GridSensitiveHead(ANCHORS, [8, 16], convention, **options)

    def forward(self, x):
        return self.head([self.fine(x), self.coarse(x)])


def test_our_head_on_a_backbone_is_fused_at_any_size(tmp_path):
    network, x = (
        with_seeded_weights(Network("pp-yolo", iou_aware=0.4)),
        torch.linspace(-3, 3, 7680).sin().view(1, 3, 32, 80),
    )
    exported = export(network, tmp_path / "b", dynamic={"x": "1x3x32x32:1x3x48x64:2x3x96x96"})
    assert [(site.op, site.reason) for site in exported.manifest.sites] == [("GridSensitiveDecode", None)] * 2
    for actual, expected in zip(load(exported.path).run({"x": x.numpy()}).values(), network(x), strict=True):
        assert relative_l2(actual, expected.detach().numpy()) < 1e-5


def test_a_backbone_with_our_head_becomes_a_detector(tmp_path):
    detector = with_seeded_weights(
        YoloDetector(Network("yolov5"), (48, 64), letterbox=114 / 255, names=list("abc"))
    )
    model, frame = load(export(detector, tmp_path / "b").path), seeded_picture(100, 90, 7)
    with torch.no_grad():
        expected = detector(frame, 0.25, 0.45)
    found = model.detect(frame.numpy())
    assert len(found) > 3
    assert relative_l2(found.boxes, expected["boxes"].numpy()) < 1e-5
    assert model.label(2) == "c"
    assert build(tmp_path / "b").size > 0


@pytest.mark.parametrize(("precision", "pixels", "score"), [("fp16", 1, 0.01), ("int8", 15, 0.15)])
def test_lower_precision_finds_darknets_objects_and_its_check_can_fail(tmp_path, precision, pixels, score):
    folder, photos = data("darknet/nano-coco"), data("darknet/photos")
    options = {"weights": folder / "nano-coco.weights", "precision": precision, "calibrate": photos}
    bundle = export(folder / "nano-coco.cfg", tmp_path / "b", **options).path
    stored = {each.data_type for each in onnx.load(bundle / "model.onnx").graph.initializer if len(each.dims) == 4}
    assert {"fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}[precision] in stored
    opened = Bundle.open(bundle)
    expected = json.loads((folder / "detections.json").read_text())["person.jpg"][:3]
    for model in (load(bundle), Detector(opened.manifest, OnnxRuntime(portable_graph(opened)))):
        found = model.detect(read_picture(photos / "person.jpg"))
        for index, darknet in enumerate(expected):
            assert found.class_ids[index] == darknet["class_id"]
            assert abs(found.boxes[index] - darknet["xyxy"]).max() < pixels
            assert abs(found.scores[index] - darknet["score"]) < score
    assert build(bundle).size > 0
    replace_graph(bundle, with_weight_changed(bundle, "anchors", lambda anchors: anchors[:, ::-1]))
    assert not check(bundle, "onnxruntime").passed


def test_int8_needs_pictures(sources, tmp_path):
    with pytest.raises(InputError, match="needs --calibrate"):
        export(sources / "small.cfg", tmp_path / "b", weights=sources / "small.weights", precision="int8")
