"""A stand-in for CUDA, with host memory for device memory. It proves only trifuse's own logic."""

import ctypes
import enum
import os
from types import SimpleNamespace

Status = enum.IntEnum("Status", {"cudaSuccess": 0, "cudaErrorInvalidValue": 1, "cudaErrorInsufficientDriver": 35})
cudaMemcpyKind = enum.Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
allocations = {}
DRIVER = int(os.environ.get("STAND_IN_DRIVER", 13010))


def cudaGetDevice():
    return (Status.cudaSuccess, 0) if DRIVER >= 13000 else (Status.cudaErrorInsufficientDriver, None)


def cudaGetDeviceProperties(device):
    name = os.environ.get("STAND_IN_GPU", "Stand-in").encode()
    return Status.cudaSuccess, SimpleNamespace(name=name, major=8, minor=9)


def cudaDriverGetVersion():
    return Status.cudaSuccess, DRIVER


def cudaStreamCreate():
    return Status.cudaSuccess, 7


def cudaStreamSynchronize(stream):
    return (Status.cudaSuccess,)


cudaStreamDestroy = cudaStreamSynchronize


def cudaMalloc(size):
    memory = ctypes.create_string_buffer(size)
    allocations[ctypes.addressof(memory)] = memory
    return Status.cudaSuccess, ctypes.addressof(memory)


def cudaFree(address):
    del allocations[address]
    return (Status.cudaSuccess,)


def cudaMemcpyAsync(destination, source, size, kind, stream):
    on_device = destination if kind is cudaMemcpyKind.cudaMemcpyHostToDevice else source
    if on_device not in allocations or size > len(allocations[on_device]):
        return (Status.cudaErrorInvalidValue,)
    ctypes.memmove(destination, source, size)
    return (Status.cudaSuccess,)
