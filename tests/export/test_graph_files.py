"""`.pt2` and `.onnx` files as sources."""

import zipfile
from fractions import Fraction

import onnx
import pytest
import torch
from torch import nn

from spellings import write_onnx
from support import relative_l2
from trifuse.engines import InputError, load
from trifuse.export import export
from trifuse.export.affinity import NonLocalBlock
from trifuse.tools.samples import with_seeded_weights

X = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(1))


class WithOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = NonLocalBlock(4)

    def forward(self, x, gain, *, shift):
        return {"z": self.block(x) * gain + shift}


MODULE = with_seeded_weights(WithOptions())


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, shapes = tmp_path_factory.mktemp("pt2") / "net.pt2", ({3: torch.export.Dim("w", max=30)}, None, None)
    torch.export.save(torch.export.export(MODULE, (X, 3), {"shift": torch.ones(1)}, dynamic_shapes=shapes), path)
    return path


def test_an_exported_program(program, tmp_path):
    exported = export(program, tmp_path / "b", dynamic={"x": "2x4x5x2:2x4x5x6:2x4x5x30"})
    assert [(site.where, site.reason) for site in exported.manifest.sites] == [("block", None)]
    assert exported.parity.measurements[0].case == "example"
    x, shift = X[..., :4].contiguous(), torch.tensor([0.5])
    actual = load(exported.path).run({"x": x.numpy(), "shift": shift.numpy()})["z"]
    assert relative_l2(actual, MODULE(x, 3, shift=shift)["z"].detach().numpy()) < 1e-5


@pytest.mark.parametrize(
    ("shape", "message"),
    [("2x4x5x31", "axis 3 of 'x' was exported up to 30, not 31"), ("1x4x5x6", r"is 2x4x5x\?")],
)
def test_a_shape_that_the_program_does_not_take(program, tmp_path, shape, message):
    with pytest.raises(InputError, match=message):
        export(program, tmp_path / "b", inputs={"x": shape})


@pytest.mark.parametrize(
    "part", ["data/sample_inputs/model.pt", "data/constants/custom_obj_0", "weights_config.json"]
)
def test_a_pickle_in_a_program_is_not_executed(program, tmp_path, part):
    with zipfile.ZipFile(program) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = next((name for name in parts if name.endswith(part)), f"net/{part}")
    torch.save(Fraction(1, 2), tmp_path / "pickle")
    is_json = part.endswith("json")
    parts[name] = (
        parts[name].replace(b'"use_pickle": false', b'"use_pickle": true')
        if is_json
        else (tmp_path / "pickle").read_bytes()
    )
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        for each, content in parts.items():
            archive.writestr(each, content)
    with pytest.raises(InputError, match=f"holds pickled objects .*{part}"):
        export(tmp_path / "net.pt2", tmp_path / "b")


def test_external_data_is_read_from_beside_the_file_and_named_when_it_is_lost(tmp_path):
    model = onnx.load(write_onnx(MODULE.block, X, tmp_path / "whole.onnx", dynamo=False))
    (tmp_path / "away").mkdir()
    path = tmp_path / "away" / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    exported = export(path, tmp_path / "b")
    assert [site.reason for site in exported.manifest.sites] == [None]
    path.with_name("m.data").unlink()
    assert (
        relative_l2(load(exported.path).run({"x": X.numpy()})["output"], MODULE.block(X).detach().numpy()) < 1e-5
    )
    with pytest.raises(InputError, match=r"m\.data"):
        export(path, tmp_path / "b")


def test_stale_and_shared_names_of_sizes_in_a_file_are_not_trusted(tmp_path):
    path = write_onnx(MODULE.block, X, tmp_path / "m.onnx", dynamo=False, dynamic_axes=(2, 3))
    model = onnx.load(path)
    for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_param = "side"
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    exported = export(path, tmp_path / "b", dynamic={"x": "2x4x2x2:2x4x5x5:2x4x8x8"})
    assert [site.reason for site in exported.manifest.sites] == [None]
    assert (
        relative_l2(load(exported.path).run({"x": X.numpy()})["output"], MODULE.block(X).detach().numpy()) < 1e-5
    )


class Padding(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x, (0, 1)) if x.shape[0] % 2 else x + 0


@pytest.mark.parametrize(
    ("module", "message"),
    [(Padding(), "does not hold at x=5 .*% 2"), (nn.Dropout(), "exported in training mode")],
    ids=["guard", "training"],
)
def test_a_program_that_would_compute_something_else(tmp_path, module, message):
    program = torch.export.export(module, (torch.ones(6),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(InputError, match=message):
        export(tmp_path / "m.pt2", tmp_path / "b", dynamic={"x": "4:6:8"})
