import numpy as np
import onnx
import pytest
import torch
from mmcv.cnn import NonLocal1d, NonLocal2d, NonLocal3d
from torch import nn

from spellings import write_onnx
from support import data, relative_l2
from trifuse.engines import InputError, build, load
from trifuse.engines.bundle import Bundle
from trifuse.engines.graphs import portable_graph
from trifuse.engines.runtime import OnnxRuntime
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
    assert [(site.where, site.reason) for site in sites] == [("0", None), ("1", None), ("3", None)]


@pytest.mark.parametrize("mode", ["dot_product", "embedded_gaussian", "gaussian"])
def test_the_other_modes_equal_mmcvs_and_export(tmp_path, mode):
    theirs = with_seeded_weights(
        NonLocal2d(6, mode=mode, sub_sample=True, use_scale=False, norm_cfg={"type": "BN"})
    )
    names = {
        "g.0.conv": "g",
        "phi.0.conv": "phi",
        "theta.conv": "theta",
        "conv_out.conv": "w_z",
        "conv_out.bn": "norm",
    }
    state = {
        f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": each
        for key, each in theirs.state_dict().items()
    }
    block, x = NonLocalBlock(6, sub_sample=True, mode=mode), noise(2, 6, 9, 8)
    block.load_state_dict(state | {"w_z.bias": torch.zeros(6)})
    (site,) = export(block, tmp_path / "b", example_inputs=(x,)).manifest.sites
    assert (site.op, site.reason) == (
        "DotAffinity",
        None if mode == "dot_product" else "its affinity map goes through Softmax",
    )
    assert contribution_error(tmp_path / "b", theirs, x) < 1e-5


def test_lengths_are_followed_through_strides_and_pools_in_a_torchscript_file(tmp_path):
    def block(mode="concatenation"):
        return NonLocal2d(4, mode=mode, sub_sample=True)

    layers = [nn.Conv2d(3, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1), block(), nn.MaxPool2d(2, ceil_mode=True)]
    layers += [NonLocalBlock(4), block("dot_product"), nn.Upsample(scale_factor=2), block()]
    network, x = with_seeded_weights(nn.Sequential(*layers)), noise(2, 3, 45, 52)
    path = write_onnx(network, noise(1, 3, 32, 32), tmp_path / "m.onnx", dynamo=False, dynamic_axes=(0, 2, 3))
    with pytest.raises(InputError, match="no fixed shape"):
        export(path, tmp_path / "b")
    assert reasons(export(path, tmp_path / "b", dynamic={"x": "1x3x24x24:1x3x32x32:2x3x60x60"})) == [None] * 4
    assert relative_l2(load(tmp_path / "b").run({"x": x.numpy()})["output"], network(x).detach().numpy()) < 1e-5


class Variant(nn.Module):
    def __init__(self, activation=torch.relu, after=lambda f: f / 9, w=None, before=lambda z: z, finish=None):
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv1d(4, width, 1) for width in (3, 2, 4))
        self.w = w or nn.Conv2d(5, 1, 1)
        self.before, self.activation, self.after = before, activation, after
        self.finish = finish or (lambda f, g: f @ g)

    def forward(self, x):
        parts = [self.theta(x)[..., None].repeat(1, 1, 1, 9), self.phi(x)[:, :, None].repeat(1, 1, 9, 1)]
        f = self.after(self.activation(self.before(self.w(torch.cat(parts, 1)))))
        return self.finish(f, self.g(x).transpose(1, 2)[:, None])


PAIRS = torch.arange(81.0).reshape(9, 9).sin()
THROUGH, ELSEWHERE = "its affinity map goes through ", "its affinity map is also used elsewhere"
MASKED = "its affinity map is masked, or weighted pair by pair"
VARIANTS = {
    "scaled": ({"after": lambda f: -0.5 * f}, [None]),
    "negated-before-relu": ({"before": lambda z: -2 * z + 0.3}, [None]),
    "transposed": ({"after": lambda f: f.transpose(2, 3)}, [None]),
    "weighted-by-key": ({"after": lambda f: f * PAIRS[0]}, [None]),
    "divided-by-query": ({"after": lambda f: f / (2 + PAIRS[:, :1])}, [None]),
    "biased-by-key": ({"before": lambda z: z + PAIRS[0]}, [None]),
    "three-heads": ({"w": nn.Conv2d(5, 3, 1)}, [None]),
    "two-linear-layers": ({"w": nn.Sequential(nn.Conv2d(5, 6, 1), nn.Conv2d(6, 2, 1, groups=2))}, [None]),
    "one-map-two-values": ({"finish": lambda f, g: f @ g + f @ g.tanh()}, [None, None]),
    "gated": ({"activation": lambda z: z * (z > 0)}, [None]),
    "where": ({"activation": lambda z: torch.where(z > 0, z, torch.zeros_like(z))}, [None]),
    "filled": ({"activation": lambda z: z.masked_fill(z <= 0, 0)}, [None]),
    "normalised-pairs": ({"w": nn.Sequential(nn.BatchNorm2d(5), nn.Conv2d(5, 1, 1))}, [None]),
    "negative-part": ({"activation": lambda z: z.masked_fill(z > 0, 0)}, [THROUGH + "Where"]),
    "leaky": ({"activation": nn.LeakyReLU(0.2)}, [THROUGH + "LeakyRelu"]),
    "relu6": ({"activation": nn.ReLU6()}, [THROUGH + "Clip"]),
    "squared": ({"after": lambda f: f * f}, [MASKED]),
    "shifted": ({"after": lambda f: f + 1}, [THROUGH + "Add"]),
    "softmax": ({"after": lambda f: f.softmax(-1)}, [THROUGH + "Softmax"]),
    "no-relu": ({"activation": lambda z: z}, ["its affinity has no ReLU"]),
    "masked": ({"after": lambda f: f * PAIRS}, [MASKED]),
    "pair-bias": ({"before": lambda z: z + PAIRS}, ["a value for each pair is added to its affinity"]),
    "3x3": (
        {"w": nn.Conv2d(5, 1, 3, padding=1)},
        ["its projection is a convolution that is wider than 1x1, strided or padded"],
    ),
    "hidden-layer": (
        {"w": nn.Sequential(nn.Conv2d(5, 6, 1), nn.ReLU(), nn.Conv2d(6, 1, 1))},
        ["what follows its ReLU was not recognised as a sum of values over the keys"],
    ),
    "row-normalised": ({"after": lambda f: f / (1 + f.sum(3, keepdim=True))}, [ELSEWHERE]),
    "map-returned": ({"finish": lambda f, g: (f @ g, f)}, [ELSEWHERE]),
    "one-of-two-values-masked": (
        {"finish": lambda f, g: f @ g + (f * PAIRS) @ g},
        [ELSEWHERE, MASKED],
    ),
}


@pytest.mark.parametrize(("variant", "expected"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_is_fused_or_left_with_its_reason(tmp_path, variant, expected):
    module, x = with_seeded_weights(Variant(**variant)), noise(2, 4, 9)
    assert reasons(export(write_onnx(module, x, tmp_path / "m.onnx", dynamo=False), tmp_path / "b")) == expected
    results = module(x)
    outputs = load(tmp_path / "b").run({"x": x.numpy()}).values()
    for actual, wanted in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
        assert relative_l2(actual, wanted.detach().numpy()) < 1e-5


class NoBlock(nn.Module):
    """Outer sums, repeats and products that have nothing to do with an affinity."""

    def __init__(self):
        super().__init__()
        self.mix, self.mlp = nn.Conv2d(8, 4, 1), nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 5))

    def forward(self, x):
        gated = x * (x.mean(2, keepdim=True) + x.mean(3, keepdim=True)).relu()
        context = self.mix(torch.cat([gated, x.mean((2, 3), keepdim=True).expand_as(x)], 1)).relu()
        return (self.mlp(context).relu() @ x.transpose(2, 3)).mean(1)


def test_ordinary_layers_are_not_listed(tmp_path):
    assert reasons(export(with_seeded_weights(NoBlock()), tmp_path / "b", inputs={"x": "2x4x6x5"})) == []


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_is_refused_with_its_place(bundles, poison):
    model, x = load(bundles / "tensors"), np.full((2, 8, 6, 6), 1e30, np.float32)
    assert model.run({"x": x})["output"].shape == x.shape
    x[1, 3, 0, 5] = poison
    with pytest.raises(InputError, match=rf"expected finite numbers, got {poison} at \[1, 3, 0, 5\]"):
        model.run({"x": x})


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = NonLocalBlock(4, dimensions=1)

    def forward(self, x, mask):
        return self.block(x) * mask.exp()


def test_an_input_whose_example_has_infinities_may_have_them(tmp_path):
    x, mask = noise(1, 4, 3), torch.tensor([0, -torch.inf, 0])
    exported = export(with_seeded_weights(Masked()), tmp_path / "b", example_inputs=(x, mask))
    assert exported.manifest.finite_inputs == ("x",)
    assert not load(exported.path).run({"x": x.numpy(), "mask": mask.numpy()})["output"][..., 1].any()


class Across(nn.Module):
    """Queries from one input, and keys from the start of another, of which some are masked."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 1), nn.Linear(16, 1)

    def forward(self, x, y):
        y = y[:, :450]
        b = self.b(y).masked_fill(y[..., :1] > 4, -torch.inf)
        return torch.relu(self.a(x) + b.transpose(1, 2)) @ y / y.shape[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt's graph"])
def test_two_inputs_a_slice_that_may_end_early_and_keys_masked_with_infinity(tmp_path, backend):
    module, x, y = with_seeded_weights(Across()), noise(2, 500, 16), noise(2, 440, 16)
    axes = {name: {0: f"{name}_batch", 1: f"{name}_length"} for name in "xy"}
    torch.onnx.export(module, (x, y), tmp_path / "m.onnx", dynamo=False, input_names=["x", "y"], dynamic_axes=axes)
    exported = export(tmp_path / "m.onnx", tmp_path / "b", dynamic=dict.fromkeys("xy", "1x8x16:2x20x16:2x500x16"))
    assert reasons(exported) == [None]
    y[0, 300:, 0] = y[1, :, 0] = 5
    graph = (
        portable_graph(Bundle.open(exported.path))
        if backend != "onnxruntime"
        else str(exported.path / "model.onnx")
    )
    (actual,) = OnnxRuntime(graph).run({"x": x.numpy(), "y": y.numpy()}).values()
    assert relative_l2(actual, module(x, y).detach().numpy()) < 1e-5
    assert not actual[1].any()
