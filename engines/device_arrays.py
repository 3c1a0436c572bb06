"""The arrays and streams of PyCUDA, CuPy and PyTorch, read without importing any of them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import InputError, first_line
from .manifest import Shape


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: Shape
    dtype: np.dtype[Any]
    read_only: bool = False
    stream: int | None = None  # on which its owner may still be working on it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: "DeviceArray") -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes


def device_array(value: object, what: str) -> DeviceArray | None:
    """`value` by the CUDA Array Interface, or None if it is not on a GPU."""
    if isinstance(value, DeviceArray):
        return value
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, KeyError) as error:  # PyTorch, for a tensor that needs gradients or has no NumPy type
        raise InputError(f"{what}: not usable as a device array ({first_line(error)})") from error
    if interface is None:
        return None
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = interface.get("strides") or dense
    if any(size > 1 and stride != step for size, stride, step in zip(shape, strides, dense, strict=True)):
        raise InputError(f"{what}: a device array must be contiguous, in row-major order; copy it first")
    address, read_only = interface["data"]
    return DeviceArray(int(address), shape, dtype, read_only, interface.get("stream"))


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr", "handle"):  # PyTorch, CuPy and PyCUDA before that protocol
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise InputError(f"stream: expected a stream of PyCUDA, CuPy or PyTorch, or its handle, got {stream!r}")
