"""What a module returns, as tensors by name."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from ..engines.errors import InputError
from ..engines.files import Arrays


def _named_tensors(result: Any, name: str) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {name or "output": result}
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        items = (result if isinstance(result, Mapping) else result._asdict()).items()
        parts = {f"{name}_{key}" if name else str(key): value for key, value in items}
    elif isinstance(result, list | tuple):
        parts = {f"{name or 'output'}_{index}": value for index, value in enumerate(result)}
    else:
        raise InputError(f"it returns a {type(result).__name__}, and only tensors can be exported")
    return {key: tensor for part, value in parts.items() for key, tensor in _named_tensors(value, part).items()}


def named_outputs(result: Any, input_names: Container[str]) -> dict[str, Tensor]:
    return {f"{key}_out" if key in input_names else key: each for key, each in _named_tensors(result, "").items()}


def outputs_of(forward: Callable[..., Any], feed: Arrays) -> Arrays:
    with torch.no_grad():
        result = forward(*(torch.tensor(array) for array in feed.values()))
    return {name: tensor.numpy().copy() for name, tensor in named_outputs(result, feed).items()}
