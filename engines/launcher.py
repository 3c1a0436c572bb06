"""Our kernels on the GPU without TensorRT: the PTX that an engine would get, launched as it would be."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ..plugins.launch import Call
from ..plugins.ptx import compile_call
from .device import Device
from .device_arrays import DeviceArray
from .files import Array
from .gpu import Gpu, cuda_result


class Launcher:
    def __init__(self, gpu: Gpu) -> None:
        self.device = Device(gpu)
        self._functions: dict[str, Any] = {}

    def launch(self, call: Call, inputs: Sequence[int], outputs: Sequence[int], stream: Any) -> None:
        """Queue the kernel on device addresses."""
        cuda, launch = self.device.cuda, call.launch
        ptx = compile_call(call, self.device.gpu.sm)
        values = (*inputs, *launch.scalars.values(), *outputs)
        pointer, scalar = [ctypes.c_void_p], [ctypes.c_int]
        types = tuple(pointer * len(inputs) + scalar * len(launch.scalars) + pointer * len(outputs))
        grid, block = (launch.programs, 1, 1), (ptx.threads, 1, 1)
        with self.device:
            if ptx.entry not in self._functions:
                module = cuda_result(cuda.cuModuleLoadData(ptx.text.encode() + b"\0"))
                self.device.cleanup.callback(cuda.cuModuleUnload, module)
                self._functions[ptx.entry] = cuda_result(cuda.cuModuleGetFunction(module, ptx.entry.encode()))
            function = self._functions[ptx.entry]
            cuda_result(
                cuda.cuLaunchKernel(function, *grid, *block, ptx.shared_memory, stream, (values, types), 0)
            )

    def run(self, call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """The kernel on host arrays. What it leaves unwritten in `outputs` stays as it was."""
        # Keyed by size, no buffer is larger than its array, and compute-sanitizer sees any step past the end.
        arrays = {(index, array.nbytes): array for index, array in enumerate((*inputs, *outputs))}
        with self.device as device:
            device.upload(arrays)
            placed = {
                key: DeviceArray(device.buffer(key, array.nbytes), array.shape, array.dtype)
                for key, array in arrays.items()
            }
            addresses = [each.address for each in placed.values()]
            self.launch(call, addresses[: len(inputs)], addresses[len(inputs) :], device.stream)
            results = device.download(dict(list(placed.items())[len(inputs) :]))
        for output, result in zip(outputs, results.values(), strict=True):
            output[...] = result
