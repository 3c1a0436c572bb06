import numpy as np
import onnx
import pytest
import torch
from mmcv.cnn import NonLocal1d, NonLocal2d, NonLocal3d
from torch import nn

from support import data, relative_l2
from trifuse.engines import InputError, build, load
from trifuse.export import export
from trifuse.export.affinity import NonLocalBlock
from trifuse.tools.samples import with_seeded_weights


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def contribution_error(bundle, block, x):
    """Of what the block adds to x, so that the residual path cannot hide it."""
    with torch.no_grad():
        expected = (block(x) - x).numpy()
    return relative_l2(load(bundle).run({"x": x.numpy()})["output"] - x.numpy(), expected)


def reasons(exported):
    return [site.reason for site in exported.manifest.sites]


class SmallNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 256, 3, stride=2, padding=1)
        self.block = NonLocal2d(256, sub_sample=True, mode="concatenation")
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        features = self.stem(x)
        z = self.block(features)
        return {"logits": self.head(z.relu().mean((2, 3))), "contribution": z - features}


def test_mmcv_block_of_256_channels_at_56x56_in_a_network(tmp_path):
    network, x = with_seeded_weights(SmallNetwork()), noise(1, 3, 112, 112)
    exported = export(network, tmp_path / "b", inputs={"x": x.shape})
    assert reasons(exported) == [None]
    ops = {node.op_type for node in onnx.load(exported.path / "model.onnx").graph.node}
    assert not ops & {"Tile", "Expand", "Concat"}

    active = []
    network.block.concat_project.register_forward_hook(lambda _, __, f: active.append((f > 0).float().mean()))
    with torch.no_grad():
        expected = network(x)
    assert 0.1 < active[0] < 0.9
    actual = load(exported.path).run({"x": x.numpy()})
    for name in ("logits", "contribution"):
        assert relative_l2(actual[name], expected[name].numpy()) < 1e-5
    assert build(exported.path).size > 0


def test_the_trained_semgcn_block(tmp_path):
    stored = {key: torch.from_numpy(array) for key, array in np.load(data("affinity/semgcn_block.npz")).items()}
    x, output = stored.pop("input"), stored.pop("output")
    renamed = {
        "g.0": "g",
        "phi.0": "phi",
        "theta": "theta",
        "concat_project.0": "w",
        "W.0": "w_z",
        "W.1": "norm",
    }
    block = NonLocalBlock(128, dimensions=1, sub_sample=True)
    block.load_state_dict(
        {f"{renamed[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": stored[key] for key in stored}
    )

    exported = export(block, tmp_path / "b", example_inputs=(x,))
    assert reasons(exported) == [None]
    actual = load(exported.path).run({"x": x.numpy()})["output"]
    assert relative_l2(actual - x.numpy(), (output - x).numpy()) < 1e-5


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: NonLocal1d(6, mode="concatenation"), (2, 6, 13)),
        (lambda: NonLocal2d(6, mode="concatenation", norm_cfg={"type": "BN"}, sub_sample=True), (2, 6, 7, 5)),
        (lambda: NonLocal3d(6, mode="concatenation", sub_sample=True), (1, 6, 3, 4, 6)),
        (lambda: NonLocalBlock(6, dimensions=3, sub_sample=True), (2, 6, 3, 4, 6)),
    ],
    ids=["mmcv-1d", "mmcv-2d-norm", "mmcv-3d", "ours-3d"],
)
def test_other_ranks(tmp_path, make, shape):
    block, x = with_seeded_weights(make()), noise(*shape)
    assert reasons(export(block, tmp_path / "b", example_inputs=(x,))) == [None]
    assert contribution_error(tmp_path / "b", block, x) < 1e-5


def test_dynamic_shapes_divide_by_the_keys_of_each_input(tmp_path):
    block = with_seeded_weights(NonLocal2d(6, mode="concatenation", sub_sample=True))
    assert reasons(export(block, tmp_path / "b", dynamic={"x": "1x6x2x2:1x6x8x8:4x6x24x24"})) == [None]
    assert contribution_error(tmp_path / "b", block, noise(3, 6, 13, 18)) < 1e-5


def test_blocks_in_a_row_are_all_fused_and_named(tmp_path):
    network = with_seeded_weights(nn.Sequential(NonLocalBlock(6), NonLocalBlock(6), nn.ReLU(), NonLocalBlock(6)))
    sites = export(network, tmp_path / "b", inputs={"x": "1x6x5x5"}).manifest.sites
    assert [(site.where, site.reason) for site in sites] == [("0.w", None), ("1.w", None), ("3.w", None)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(
    "make", [lambda: NonLocal2d(6, mode="concatenation"), lambda: NonLocalBlock(6)], ids=["mmcv", "ours"]
)
def test_a_file_from_the_torchscript_exporter(tmp_path, make, opset):
    block, x = with_seeded_weights(make()), noise(2, 6, 5, 7)
    names = {"input_names": ["x"], "output_names": ["output"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(block, (x,), tmp_path / "m.onnx", dynamo=False, opset_version=opset, **names)
    with pytest.raises(InputError, match="no fixed shape"):
        export(tmp_path / "m.onnx", tmp_path / "b")
    assert reasons(export(tmp_path / "m.onnx", tmp_path / "b", inputs={"x": "2x6x5x7"})) == [None]
    assert contribution_error(tmp_path / "b", block, x) < 1e-5


class Variant(nn.Module):
    def __init__(self, activation=torch.relu, after=lambda f: f / 9, keys_first=False, kernel=1, give_map=False):
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv1d(4, width, 1) for width in (3, 2, 4))
        self.w = nn.Conv2d(5, 1, kernel, padding="same")
        self.activation, self.after, self.keys_first, self.give_map = activation, after, keys_first, give_map

    def forward(self, x):
        parts = [self.theta(x)[..., None].repeat(1, 1, 1, 9), self.phi(x)[:, :, None].repeat(1, 1, 9, 1)]
        f = self.after(self.activation(self.w(torch.cat(parts[::-1] if self.keys_first else parts, 1))).squeeze(1))
        y = f @ self.g(x).transpose(1, 2)
        return (y, f) if self.give_map else y


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ({"keys_first": True}, None),
        ({"after": lambda f: -0.5 * f}, None),
        ({"after": lambda f: f}, None),
        ({"activation": nn.LeakyReLU(0.2)}, "LeakyRelu follows its projection, not Relu"),
        ({"after": lambda f: f.softmax(-1)}, "its affinity map goes through Softmax"),
        ({"after": lambda f: f.transpose(1, 2)}, "its affinity map goes through Transpose"),
        ({"after": lambda f: f * torch.arange(9.0)}, "its affinity map goes through Mul"),
        ({"kernel": 3}, "its projection is not a constant fp32 1x1 convolution to one channel"),
        ({"give_map": True}, "its affinity map is also used elsewhere"),
    ],
    ids=[
        "keys-first",
        "scaled",
        "undivided",
        "leaky",
        "softmax",
        "transposed",
        "masked",
        "3x3",
        "map-returned",
    ],
)
def test_a_variant_is_fused_or_left_with_its_reason(tmp_path, variant, reason):
    module, x = with_seeded_weights(Variant(**variant)), noise(2, 4, 9)
    assert reasons(export(module, tmp_path / "b", example_inputs=(x,))) == [reason]
    expected = module(x)[0] if module.give_map else module(x)
    actual = next(iter(load(tmp_path / "b").run({"x": x.numpy()}).values()))
    assert relative_l2(actual, expected.detach().numpy()) < 1e-5


def test_more_keys_than_tensorrt_sorts_run_here_and_are_refused_by_build(tmp_path):
    block = with_seeded_weights(NonLocalBlock(2, dimensions=1))
    export(block, tmp_path / "b", dynamic={"x": "1x2x8:1x2x100:1x2x3841"})
    with pytest.raises(InputError, match="up to 3841 keys"):
        build(tmp_path / "b")
