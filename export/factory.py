"""`package.module:factory`, with a checkpoint's weights in it."""

import pkgutil
import sys
from pathlib import Path

from torch import nn

from ..engines.errors import InputError, first_line
from .state_dicts import load_weights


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
        load_weights(module, weights)
    return module
