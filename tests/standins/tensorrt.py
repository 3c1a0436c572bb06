"""A stand-in for TensorRT whose "engine" is an ONNX graph. It proves only trifuse's own logic."""

import enum
import os

import numpy as np
import onnxruntime
from cuda.bindings.runtime import allocations

__version__ = "99.0"

TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")


class Logger:
    ERROR = 1

    def __init__(self, severity):
        self.min_severity = severity


def init_libnvinfer_plugins(logger, namespace):
    return True


def nptype(dtype):
    return np.dtype({"float": "float32"}.get(dtype, dtype))


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        if plan == b"abort":
            os.abort()
        return ICudaEngine(plan)


class ICudaEngine:
    def __init__(self, plan):
        self._session = session = onnxruntime.InferenceSession(plan)
        self._inputs = session.get_inputs() + session.get_overridable_initializers()
        self._tensors = {each.name: each for each in self._inputs + session.get_outputs()}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].type.removeprefix("tensor(").removesuffix(")")

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self._tensors[name] in self._inputs else TensorIOMode.OUTPUT

    def create_execution_context(self, strategy):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}

    def _view(self, name, shape):
        dtype = nptype(self._engine.get_tensor_dtype(name))
        return np.ndarray(shape, dtype, allocations[self._addresses[name]])

    def _results(self):
        session = self._engine._session
        feed = {each.name: self._view(each.name, self._shapes[each.name]) for each in self._engine._inputs}
        return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def get_tensor_shape(self, name):
        if self._engine.get_tensor_mode(name) is TensorIOMode.INPUT:
            return self._shapes.get(name, (-1,))
        return self._results()[name].shape

    def update_device_memory_size_for_shapes(self):
        return 256

    def set_device_memory(self, address, size):
        assert len(allocations[address]) >= size

    def execute_async_v3(self, stream):
        for name, array in self._results().items():
            self._view(name, array.shape)[...] = array
        return True
