"""A user's `nn.Module`: traced, with its non-local blocks fused."""

import inspect
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ..engines.errors import InputError, ParityError
from ..engines.files import Arrays
from ..engines.manifest import InputSpec, Shape
from ..engines.metrics import TENSOR_TOLERANCE, relative_error
from ..engines.runtime import OnnxRuntime
from .draft import Draft
from .graphs import serialised
from .mlstm.embedded import fusing_layers
from .options import Options
from .outputs import outputs_of
from .tensor_cases import format_feed, input_specs, seeded_feeds
from .tensors import IN_PIECES, tensors_draft
from .tracing import evaluating, trace
from .yolo.embedded import fusing_heads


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


def _draft(module: nn.Module, specs: Sequence[InputSpec], examples: Arrays, half: bool) -> Draft:
    # torch.export would take a dynamic axis of length 1 for a constant.
    traced = next(
        feed
        for feed in seeded_feeds(specs, examples).values()
        if all(feed[spec.name].shape[axis] > 1 for spec in specs for axis in spec.dynamic_axes)
    )
    with fusing_layers(module), fusing_heads(module):
        model = trace(module, {name: torch.from_numpy(array) for name, array in traced.items()}, specs)
    with evaluating(module):
        return tensors_draft(model, specs, examples, partial(outputs_of, module), half)


def _shrunk(spec: InputSpec, channels: int) -> InputSpec:
    """With at most about 1,000 positions, if the axis `channels` holds the channels and the first the batch."""
    space = [axis for axis in range(1, len(spec.min)) if axis != channels % len(spec.min)]
    most = {1: 256, 2: 32}.get(len(space), 8)
    shape = tuple(min(size, most) if axis in space else size for axis, size in enumerate(spec.min))
    return replace(spec, min=shape, opt=shape, max=shape)


def _check_shrunk(module: nn.Module, specs: Sequence[InputSpec]) -> None:
    """A reference in pieces starts from the operands that the rewrite found. Only PyTorch can vouch for those."""
    for channels in (1, -1):
        try:
            draft = _draft(module, [_shrunk(spec, channels) for spec in specs], {}, half=False)
        except InputError:  # the module does not take that shape
            continue
        (case,) = draft.cases
        with closing(OnnxRuntime(serialised(draft.model))) as runtime:
            actual = runtime.run(case.inputs)
        for name, expected in case.outputs.items():
            if not (error := relative_error(actual[name], expected)) <= TENSOR_TOLERANCE:
                raise ParityError(
                    f"{type(module).__name__}: {name!r} differs from PyTorch's by {error:.1e} on "
                    f"{format_feed(case.inputs)}; no bundle was written"
                )
        return


def convert_module(module: nn.Module, options: Options) -> Draft:
    names = _input_names(module, options)
    tensors = dict(zip(names, options.example_inputs, strict=False))
    declared: dict[str, tuple[str, Shape | None]] = dict.fromkeys(names, ("float32", None))
    declared |= {
        name: (str(each.dtype).removeprefix("torch."), tuple(each.shape)) for name, each in tensors.items()
    }
    specs = input_specs(declared, options)
    examples = {name: tensor.numpy() for name, tensor in tensors.items()}
    draft = _draft(module, specs, examples, options.half)
    if all(case.name.endswith(IN_PIECES) for case in draft.cases):
        _check_shrunk(module, specs)
    return draft
