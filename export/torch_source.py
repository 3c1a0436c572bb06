"""A user's `nn.Module`: traced, with its non-local blocks fused."""

import copy
import inspect
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.errors import InputError
from ..engines.files import Arrays
from ..engines.manifest import Shape
from .affinity.rewrite import fused_draft
from .draft import Draft
from .options import Options
from .tensor_cases import input_specs, tensor_cases
from .tracing import evaluating, trace


def _input_names(module: nn.Module, options: Options) -> list[str]:
    """In the order of forward's arguments, whatever the order of the options."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = [each.name for each in inspect.signature(module.forward).parameters.values() if each.kind in positional]
    given = list({**options.inputs, **options.dynamic})
    count = len(options.example_inputs) or len(given)
    if not count:
        raise InputError(
            f"{type(module).__name__} needs its input shapes: give --input NAME=1x3x224x224, or example_inputs"
        )
    leading = (own + [f"input_{index}" for index in range(len(own), count)])[:count]
    if set(given) <= set(leading):
        return leading
    # Other names can only be meant as new ones, in order, and only if they are not forward's own.
    if len(given) == count and not set(given) & set(own):
        return given
    raise InputError(f"{type(module).__name__} takes {', '.join(leading)} first, not {', '.join(given)}")


def _named_tensors(result: Any, name: str) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {name or "output": result}
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        items = (result if isinstance(result, Mapping) else result._asdict()).items()
        parts = {f"{name}_{key}" if name else str(key): value for key, value in items}
    elif isinstance(result, list | tuple):
        parts = {f"{name or 'output'}_{index}": value for index, value in enumerate(result)}
    else:
        raise TypeError(f"it returns a {type(result).__name__}, and only tensors can be exported")
    return {key: tensor for part, value in parts.items() for key, tensor in _named_tensors(value, part).items()}


def convert_module(module: nn.Module, options: Options) -> Draft:
    # On a GPU, TF32 would blur the reference.
    if any(tensor.device.type != "cpu" for tensor in chain(module.parameters(), module.buffers())):
        module = copy.deepcopy(module).cpu()
    names = _input_names(module, options)
    tensors = dict(zip(names, options.example_inputs, strict=False))
    declared: dict[str, tuple[str, Shape | None]] = dict.fromkeys(names, ("float32", None))
    declared |= {
        name: (str(each.dtype).removeprefix("torch."), tuple(each.shape)) for name, each in tensors.items()
    }
    specs = input_specs(declared, options)
    examples = {name: tensor.numpy() for name, tensor in tensors.items()}

    def reference(feed: Arrays) -> Arrays:
        with evaluating(module):
            result = module(*(torch.tensor(array) for array in feed.values()))
        outputs = _named_tensors(result, "")
        return {f"{key}_out" if key in feed else key: tensor.numpy().copy() for key, tensor in outputs.items()}

    cases = tensor_cases(specs, examples, reference)
    # torch.export would take a dynamic axis of length 1 for a constant.
    traced = next(
        case
        for case in cases
        if all(case.inputs[spec.name].shape[axis] > 1 for spec in specs for axis in spec.dynamic_axes)
    )
    inputs = {name: torch.tensor(array) for name, array in traced.inputs.items()}
    return fused_draft(trace(module, inputs, specs, list(traced.outputs)), specs, cases)
