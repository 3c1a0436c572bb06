"""A module's weights, from a state dict as training scripts save it."""

import pickle
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..engines.errors import InputError, reading, require
from ..engines.manifest import format_shape

State = dict[str, Any]

# What DataParallel and torch.compile put into a name, wherever in the model they were applied.
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
# Plain data that scripts save beside the weights: their arguments, and scores as NumPy numbers.
_NUMPY_MAKERS = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
_HARMLESS: list[Any] = [
    Namespace,
    np.dtype,
    np.ndarray,
    *(
        (make, f"numpy.{core}.multiarray.{name}")
        for name, make in _NUMPY_MAKERS.items()
        for core in ("core", "_core")
    ),
    *(type(np.dtype(code)) for code in "?ilfd"),
]


def read_saved(path: Path) -> object:
    if path.suffix.lower() == ".safetensors":
        require("export", "safetensors")
        from safetensors.torch import load_file

        with reading(path, "a safetensors file"):
            return load_file(path)
    with reading(path, "a PyTorch state dict"), torch.serialization.safe_globals(_HARMLESS):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path}: not a plain PyTorch state dict, and a pickle is never executed; "
                "write it with torch.save(model.state_dict(), path)"
            ) from None


def _states(saved: object, place: str = "", depth: int = 3) -> dict[str, State]:
    """Each dict of tensors in a checkpoint, by where it is."""
    if not isinstance(saved, Mapping) or not depth:
        return {}
    states = (
        {place: {str(key): each for key, each in saved.items()}}
        if any(isinstance(each, Tensor) for each in saved.values())
        else {}
    )
    for key, inner in saved.items():
        states |= _states(inner, f"{place}[{key!r}]", depth - 1)
    return states


def _renamed(state: State, own: Sequence[str]) -> State:
    """With the module's own names, where only wrappers, or one prefix on every name, set them apart."""
    if state.keys() <= set(own):
        return state
    bare = {_WRAPPERS.sub("", key): key for key in own}
    unwrapped = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    if len(unwrapped) < len(state) or len(bare) < len(own):
        return state
    # Lightning names every weight after the attribute that holds the model, and saves its other parts too.
    holders = {key.removesuffix(name) for key in unwrapped for name in list(bare)[:1] if key.endswith(f".{name}")}
    holders = {each for each in holders if all(each + name in unwrapped or "num_batches" in name for name in bare)}
    if len(holders) == 1 and not bare.keys() & unwrapped.keys():
        (prefix,) = holders
        unwrapped = {key.removeprefix(prefix): each for key, each in unwrapped.items() if key.startswith(prefix)}
    return {bare.get(key, key): tensor for key, tensor in unwrapped.items()}


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def _chosen(path: Path, own: Sequence[str]) -> State:
    saved = read_saved(path)
    states = {place: _renamed(state, own) for place, state in _states(saved).items()}
    if not states:
        raise InputError(f"{path}: expected a state dict, got a {type(saved).__name__} with no tensors by name")
    fits = {place: len(state.keys() & set(own)) for place, state in states.items()}
    best = [place for place in states if fits[place] == max(fits.values())]
    if "['state_dict']" in best:
        return states["['state_dict']"]
    if len(best) > 1 and fits[best[0]]:
        raise InputError(
            f"{path}: holds weights for this model at {_some(best)}; save the one that you mean alone"
        )
    return states[best[0]]


def load_weights(module: nn.Module, path: Path) -> None:
    own = module.state_dict(keep_vars=True)
    state = _chosen(path, list(own))
    misshapen = [
        f"{key} ({format_shape(tuple(state[key].shape))} for {format_shape(tuple(tensor.shape))})"
        for key, tensor in own.items()
        if isinstance(state.get(key), Tensor) and not is_lazy(tensor) and state[key].shape != tensor.shape
    ]
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = f"it has other shapes for {_some(misshapen)}" if misshapen else " ".join(str(error).split())
        raise InputError(f"{path}: does not fit {type(module).__name__}: {cause}") from error
    # safetensors stores a tied weight once.
    loaded = {id(own[key]) for key in own.keys() & state.keys()}
    missing = [key for key in missing if id(own[key]) not in loaded]
    if faults := [
        f"{what} {_some(keys)}" for what, keys in (("lacks", missing), ("has the unknown", unexpected)) if keys
    ]:
        raise InputError(f"{path}: does not fit {type(module).__name__}: it {' and '.join(faults)}")
