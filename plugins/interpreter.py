"""Kernels on the CPU, in Triton's interpreter, which runs the programs of a launch one after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from .launch import Call
from .ptx import signature


def interpret(call: Call, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
    """Needs a process that set TRITON_INTERPRET=1 before it imported Triton."""
    kernel, launch = call.plugin.kernel, call.launch
    assert isinstance(kernel, InterpretedFunction)
    assert all(array.flags.c_contiguous for array in (*inputs, *outputs))
    values = [*inputs, *launch.scalars.values(), *outputs]
    arguments = [_argument(value, kind) for value, kind in zip(values, signature(call).values(), strict=True)]
    with np.errstate(all="ignore"):  # a GPU overflows in silence too
        kernel[(launch.programs,)](*arguments, *launch.constants.values())


def _argument(value: Any, kind: str) -> Any:
    """Triton's own conversion takes only PyTorch's tensors."""
    data = np.array([value], np.int32) if kind == "i32" else np.array([value.ctypes.data], np.uint64)
    return tl.tensor(TensorHandle(data, tl.str_to_ty(kind, None)), tl.str_to_ty(kind, None))
