"""Work that repeats unchanged, replayed as one CUDA graph."""

from collections.abc import Callable
from typing import Any

from .device import CAPTURING
from .gpu import cuda_result

# TensorRT must have run a shape before it is captured, and a shape seen only twice does not repay a capture.
PLAIN_RUNS = 2


class Replay:
    """Holds one graph, since a change to TensorRT's context invalidates what was captured from it."""

    def __init__(self, cuda: Any, stream: Any, *, enabled: bool) -> None:
        self._cuda, self._stream = cuda, stream
        self._graph: Any = None
        self._runs = 0
        self._capturable = enabled

    def forget(self) -> None:
        if self._graph is not None:
            self._cuda.cuGraphExecDestroy(self._graph)
        self._graph, self._runs = None, 0

    def due(self) -> bool:
        """Count a run, and say whether it is the one to capture."""
        self._runs += 1
        return self._capturable and self._runs == PLAIN_RUNS + 1

    def capture(self, enqueue: Callable[[], bool]) -> None:
        """An engine with a loop or a branch may wait for the GPU, which cannot be captured. It runs plainly."""
        cuda = self._cuda
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with CAPTURING:
            cuda_result(cuda.cuStreamBeginCapture(self._stream, mode))
            try:
                enqueued = enqueue()
            finally:
                status, graph = cuda.cuStreamEndCapture(self._stream)
        if not int(status):
            if enqueued:
                status, executable = cuda.cuGraphInstantiate(graph, 0)
                self._graph = None if int(status) else executable
            cuda.cuGraphDestroy(graph)
        self._capturable = self._graph is not None

    def launch(self) -> bool:
        """False if there is no graph to launch."""
        if self._graph is not None:
            cuda_result(self._cuda.cuGraphLaunch(self._graph, self._stream))
        return self._graph is not None
