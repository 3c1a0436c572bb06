"""A TensorRT engine behind the `Runtime` interface, with host arrays in and out."""

import threading
import weakref
from functools import cache
from typing import Any

import numpy as np

from .errors import BackendUnavailableError, InputError
from .files import Arrays
from .flavours import TITLES, import_tensorrt
from .gpu import cuda_result

_WORKSPACE = ""  # no tensor has this name


@cache
def _engine_loader(flavour: str) -> tuple[Any, Any]:
    """TensorRT's runtime and its logger, which must outlive every engine."""
    trt = import_tensorrt(flavour)
    logger = trt.Logger(trt.Logger.ERROR)
    trt.init_libnvinfer_plugins(logger, "")
    return trt.Runtime(logger), logger


def _release(cuda: Any, stream: Any, buffers: dict[str, tuple[int, int]]) -> None:
    for address, _ in buffers.values():
        cuda.cudaFree(address)
    cuda.cudaStreamDestroy(stream)


class TensorRtRuntime:
    backend = "tensorrt"

    def __init__(self, flavour: str, plan: bytes) -> None:
        from cuda.bindings import runtime as cuda

        trt = import_tensorrt(flavour)
        self._engine = _engine_loader(flavour)[0].deserialize_cuda_engine(plan)
        # Memory for the largest shapes of the profile could be many times what a run needs.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = None if self._engine is None else self._engine.create_execution_context(strategy)
        if self._context is None:
            raise BackendUnavailableError(
                f"{TITLES[flavour]} cannot load the engine on this GPU; run `trifuse build` here"
            )
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._output_dtypes = {
            name: trt.nptype(self._engine.get_tensor_dtype(name))
            for name in names
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        }
        self._cuda = cuda
        self._stream = cuda_result(cuda.cudaStreamCreate())
        self._buffers: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, _release, cuda, self._stream, self._buffers)

    def _buffer(self, name: str, size: int) -> int:
        """The address of device memory that is kept between runs and only grows."""
        if name in self._buffers and self._buffers[name][1] < size:
            cuda_result(self._cuda.cudaFree(self._buffers.pop(name)[0]))
        if name not in self._buffers:
            self._buffers[name] = int(cuda_result(self._cuda.cudaMalloc(max(size, 1)))), size
        return self._buffers[name][0]

    def run(self, inputs: Arrays) -> Arrays:
        cuda, context = self._cuda, self._context
        assert context is not None
        up, down = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        with self._lock:
            for name, array in inputs.items():
                is_new_shape = tuple(context.get_tensor_shape(name)) != array.shape
                if is_new_shape and not context.set_input_shape(name, array.shape):
                    raise InputError(f"input {name!r}: the engine does not take the shape {array.shape}")
                address = self._buffer(name, array.nbytes)
                context.set_tensor_address(name, address)
                cuda_result(cuda.cudaMemcpyAsync(address, array.ctypes.data, array.nbytes, up, self._stream))

            outputs: Arrays = {}
            for name, dtype in self._output_dtypes.items():
                shape = tuple(context.get_tensor_shape(name))
                if min(shape, default=0) < 0:
                    raise BackendUnavailableError(
                        f"output {name!r} has a shape that depends on the data; run it on ONNX Runtime"
                    )
                outputs[name] = np.empty(shape, dtype)
                context.set_tensor_address(name, self._buffer(name, outputs[name].nbytes))

            workspace = context.update_device_memory_size_for_shapes()
            context.set_device_memory(self._buffer(_WORKSPACE, workspace), workspace)
            if not context.execute_async_v3(int(self._stream)):
                raise BackendUnavailableError("TensorRT failed to run the engine; its log above has the cause")
            for name, array in outputs.items():
                address = self._buffers[name][0]
                cuda_result(cuda.cudaMemcpyAsync(array.ctypes.data, address, array.nbytes, down, self._stream))
            cuda_result(cuda.cudaStreamSynchronize(self._stream))
        return outputs

    def close(self) -> None:
        with self._lock:
            self._context = self._engine = None
            self._release()
