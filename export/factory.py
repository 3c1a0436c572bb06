"""`package.module:factory`, with a checkpoint's weights in it."""

import pickle
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from ..engines.errors import InputError, first_line, reading


def module_from_factory(name: str, weights: Path | None) -> nn.Module:
    # A console script lacks the current folder, where `python -m` would find the user's code.
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{name}: cannot be called ({type(error).__name__}: {first_line(error)})") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(module, nn.Module):
        raise InputError(f"{name}: expected it to return an nn.Module, got {type(module).__name__}")
    if weights is not None:
        _load_weights(module, weights)
    return module


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _load_weights(module: nn.Module, path: Path) -> None:
    with reading(path, "a PyTorch state dict"):
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path}: not a plain PyTorch state dict, and a pickle is never executed; "
                "write it with torch.save(model.state_dict(), path)"
            ) from None
    if not isinstance(saved, Mapping):
        raise InputError(f"{path}: expected a state dict, got a {type(saved).__name__}")
    state, own = dict(saved.get("state_dict", saved)), module.state_dict()
    if state.keys() != own.keys():
        state = {str(key).removeprefix("module."): value for key, value in state.items()}

    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[:2][-1].strip()
        raise InputError(f"{path}: does not fit {type(module).__name__}: {cause}") from error
    faults = [
        f"{what} {_some(keys)}" for what, keys in (("lacks", missing), ("has the unknown", unexpected)) if keys
    ]
    if faults:
        raise InputError(f"{path}: does not fit {type(module).__name__}: it {' and '.join(faults)}")
