from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from trifuse.engines import InputError
from trifuse.export.affinity import NonLocalBlock
from trifuse.export.state_dicts import load_weights
from trifuse.tools.samples import with_seeded_weights

STATE = with_seeded_weights(NonLocalBlock(4)).state_dict()


def prefixed(prefix):
    return {prefix + key: tensor for key, tensor in STATE.items()}


def assert_loads(path):
    block = NonLocalBlock(4)
    load_weights(block, path)
    assert all(torch.equal(tensor, STATE[key]) for key, tensor in block.state_dict().items())


OPTIMISER = {"state": {0: {"step": torch.ones(())}}, "param_groups": [{"lr": 0.1}]}
SAVED = {
    "plain": STATE,
    "data-parallel": prefixed("module."),
    "compiled-and-parallel": prefixed("_orig_mod.module."),
    "wrapped-inside": {key.replace("norm.", "norm.module."): tensor for key, tensor in STATE.items()},
    "lightning": {
        "state_dict": prefixed("model.net.") | {"loss.weight": torch.ones(3)},
        "optimizer_states": [OPTIMISER],
    },
    "training-script": {
        "model": prefixed("module."),
        "optimizer": OPTIMISER,
        "best": np.float64(0.7),
        "history": np.ones(3),
        "loss": torch.ones(()),
        "args": Namespace(lr=0.1),
    },
    "beside-an-average": {"ema": NonLocalBlock(4).state_dict(), "state_dict": STATE},
    "before-batch-counters": {key: tensor for key, tensor in STATE.items() if "num_batches" not in key},
    "float64": {key: tensor.double() for key, tensor in STATE.items()},
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before-1.6"])
@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_checkpoints_as_people_save_them(tmp_path, saved, zipped):
    torch.save(saved, tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    assert_loads(tmp_path / "w.pth.tar")


def test_safetensors_also_with_tied_weights(tmp_path):
    safetensors.torch.save_file(prefixed("module."), tmp_path / "w.safetensors")
    assert_loads(tmp_path / "w.safetensors")
    saved, tied = (nn.Sequential(*[nn.Linear(3, 3)] * 2) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "tied.safetensors")
    load_weights(tied, tmp_path / "tied.safetensors")
    assert torch.equal(tied[1].weight, saved[1].weight)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"weight": torch.ones(1)}, "lacks theta.weight, .* has the unknown weight"),
        (NonLocalBlock(6).state_dict(), r"other shapes for theta.weight \(3x6x1x1 for 2x4x1x1\), theta.bias"),
        (NonLocalBlock(4), "a pickle is never executed"),
        ({"teacher": STATE, "student": STATE}, r"at \['teacher'\], \['student'\]; save the one that you mean"),
        ([1, 2], "got a list with no tensors by name"),
    ],
    ids=["keys", "shapes", "whole-module", "two-models", "list"],
)
def test_weights_that_do_not_fit(tmp_path, saved, message):
    torch.save(saved, tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_weights(NonLocalBlock(4), tmp_path / "w.pth")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name):
    (torch.save if name == "w.pth" else safetensors.torch.save_file)(STATE, tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(InputError, match=name):
        load_weights(NonLocalBlock(4), tmp_path / name)
