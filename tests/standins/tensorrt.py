"""A stand-in for TensorRT whose "engine" is an ONNX graph. It proves only trifuse's own logic.

The graph's doc string lists how the engine misbehaves: slow, leaky, uncapturable, or absent from graphs.
"""

import ctypes
import enum
import functools
import os
import time

import driver
import numpy as np
import onnxruntime

__version__ = os.environ.get("STAND_IN_TENSORRT", "99.0")

# A slow engine moves the clock on by a second, so that no test depends on real times.
_skew, _clock = [0], time.perf_counter
time.perf_counter = lambda: _clock() + _skew[0]

TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")


class Logger:
    INTERNAL_ERROR, ERROR = 0, 1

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
        return None if plan == b"refuse" else ICudaEngine(plan)


class ICudaEngine:
    def __init__(self, plan):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self._session = session = onnxruntime.InferenceSession(plan, options)
        self._inputs = session.get_inputs() + session.get_overridable_initializers()
        self._tensors = {each.name: each for each in self._inputs + session.get_outputs()}
        self._faults = session.get_modelmeta().description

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
        self._context, self._known_results = driver.contexts()[-1], {}

    def __del__(self):
        driver.calls["context destroyed elsewhere"] += driver.contexts()[-1:] != [self._context]

    def _results(self, array_of):
        session = self._engine._session
        feed = {each.name: array_of(each.name, self._shapes[each.name]) for each in self._engine._inputs}
        return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))

    def _ones(self, name, shape):
        return np.ones(shape, nptype(self._engine.get_tensor_dtype(name)))

    def _view(self, addresses, name, shape):
        like, address = self._ones(name, shape), addresses[name]
        assert driver.owner(address, like.nbytes) == [self._context, "device"]
        return np.ndarray(shape, like.dtype, (ctypes.c_char * like.nbytes).from_address(address))

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        driver.lost_bytes[0] += 4096 * ("leaky" in self._engine._faults)
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def get_tensor_shape(self, name):
        if self._engine.get_tensor_mode(name) is TensorIOMode.INPUT:
            return self._shapes.get(name, (-1,))
        return self._known_results[str(self._shapes)][name].shape

    def infer_shapes(self):
        if (shapes := str(self._shapes)) not in self._known_results:
            try:
                self._known_results[shapes] = self._results(self._ones)
            except Exception as error:
                raise RuntimeError("infer_shapes() failed") from error
        return []

    def update_device_memory_size_for_shapes(self):
        return 256

    def set_device_memory(self, address, size):
        assert driver.owner(address, size)

    def execute_async_v3(self, stream):
        assert driver.contexts()[-1] == self._context
        driver.calls["execute_async_v3"] += 1
        faults, queue = self._engine._faults, driver.streams[stream]
        if queue.captured is not None and ("uncapturable" in faults or "absent" in faults):
            queue.spoiled = "uncapturable" in faults
            return not queue.spoiled
        queue.queue(functools.partial(self._run, dict(self._addresses)))
        return True

    def _run(self, addresses):
        _skew[0] += "slow" in self._engine._faults
        for name, array in self._results(functools.partial(self._view, addresses)).items():
            self._view(addresses, name, array.shape)[...] = array
