"""A PyTorch module as the ONNX graph that `torch.onnx` makes of it."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, nn

from ..engines.errors import InputError, first_line
from ..engines.manifest import InputSpec
from .graphs import OPSET


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Inference mode for the block, and the caller's own modes again after it."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _mish(x: Any) -> Any:
    """x·tanh(softplus(x)) through one sigmoid. ONNX Runtime's own Mish costs more than the convolutions."""
    op: Any = opset18
    one, two = op.CastLike(1.0, x), op.CastLike(2.0, x)
    s = op.Sigmoid(op.Neg(x))
    return op.Mul(x, op.Sub(op.Div(two, op.Add(op.Mul(s, s), one)), one))


def trace(
    module: nn.Module,
    examples: Mapping[str, Tensor],
    ranges: Sequence[InputSpec] = (),
    output_names: Sequence[str] | None = None,
) -> ir.Model:
    """Export `module(*examples.values())`, with the axes that vary in `ranges` left dynamic."""
    inputs = tuple(example.clone() for example in examples.values())
    dynamic = torch.export.ShapesCollection()
    for tensor, spec in zip(inputs, ranges, strict=False):
        dynamic[tensor] = dict.fromkeys(spec.dynamic_axes, torch.export.Dim.DYNAMIC)
    try:
        with evaluating(module), quiet():
            program = torch.onnx.export(
                module,
                inputs,
                dynamo=True,
                opset_version=OPSET,
                input_names=list(examples),
                output_names=output_names,
                dynamic_shapes=dynamic.dynamic_shapes(module, inputs) if ranges else None,
                custom_translation_table={torch.ops.aten.mish.default: _mish},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise InputError(f"{type(module).__name__}: torch.onnx cannot export it ({first_line(cause)})") from error
    assert program is not None
    return program.model
