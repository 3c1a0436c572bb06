"""Our kernels as ahead-of-time plugins of `tensorrt.plugin`. An engine built with them stores their PTX."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from types import GenericAlias
from typing import Any

import numpy as np

from .contracts import DOMAIN
from .launch import Call, Plugin, Tensor
from .lowering import PLUGINS
from .ptx import compile_call


class _Int32Array:
    """Reads as `NDArray[np.int32]`. TensorRT 10 fails on that from Python 3.13, and on `int` from NumPy 2.4."""

    __origin__ = np.ndarray
    __args__ = (Any, np.dtype[np.int32])


def register(trt: Any, trtp: Any, sm: int) -> None:
    """`trt` and `trtp` are `tensorrt` and `tensorrt.plugin`. A process registers once."""
    for plugin in PLUGINS.values():
        _register(trt, trtp, plugin, sm)


def _typed(function: Callable[..., Any], parameters: Mapping[str, Any], result: Sequence[Any]) -> Any:
    """TensorRT learns a plugin's inputs, attributes and outputs from these signatures."""
    declared = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in parameters.items()
    ]
    vars(function)["__signature__"] = Signature(declared, return_annotation=GenericAlias(tuple, tuple(result)))
    return function


def _register(trt: Any, trtp: Any, plugin: Plugin, sm: int) -> None:
    count = len(plugin.inputs)

    def call_of(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Call:
        tensors = tuple(Tensor(np.dtype(trt.nptype(each.dtype)).name, tuple(each.shape_expr)) for each in inputs)
        return Call(plugin, tensors, {name: int(value.item()) for name, value in attributes.items()})

    def outputs(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        tensors = call_of(inputs, attributes).launch.outputs
        return tuple(trtp.from_shape_expr(each.shape, getattr(trt, each.dtype)) for each in tensors)

    def kernel(*arguments: Any) -> tuple[str, str, Any, Any]:
        call = call_of(arguments[:count], dict(zip(plugin.attributes, arguments[count:-2], strict=True)))
        ptx, launch = compile_call(call, sm), call.launch
        grid = trtp.KernelLaunchParams(grid_x=launch.programs, block_x=ptx.threads, shared_mem=ptx.shared_memory)
        scalars = trtp.SymIntExprs.from_tuple(tuple(trtp.SymInt32(each) for each in launch.scalars.values()))
        return ptx.entry, ptx.text, grid, scalars

    name = f"{DOMAIN}::{plugin.name}"
    parameters = dict.fromkeys(plugin.inputs, trtp.TensorDesc) | dict.fromkeys(plugin.attributes, _Int32Array)
    trtp.register(name)(_typed(outputs, parameters, [trtp.TensorDesc] * len(plugin.outputs)))
    parameters |= {"outputs": Parameter.empty, "tactic": int}
    trtp.aot_impl(name)(_typed(kernel, parameters, [str, str, trtp.KernelLaunchParams, trtp.SymIntExprs]))
