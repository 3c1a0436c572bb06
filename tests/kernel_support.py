"""Fused ops alone, lowered and run as kernels. Triton either compiles or interprets in a process, never both."""

import mmap
import multiprocessing
import os
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir

from trifuse.plugins import CONCAT_AFFINITY, DOMAIN, MLSTM


def fused_alone(contract, arrays, *, static=True):
    """A graph of one fused node with the types of `arrays`, and its inputs. An mLSTM's weights are constant."""
    named = {each.name: np.asarray(array) for each, array in zip(contract.inputs, arrays, strict=True)}
    values, weights = [], []
    for name, array in named.items():
        shape = array.shape if static else (None,) * array.ndim
        values.append(ir.val(name, ir.DataType.from_numpy(array.dtype), shape))
        if name in ("wmh", "wh"):
            values[-1].const_value = ir.tensor(array, name=name)
            weights.append(values[-1])
    outputs = [ir.Value(name=each.name) for each in contract.outputs]
    node = ir.node(contract.name, values, domain=DOMAIN, outputs=outputs)
    inputs = [value for value in values if value not in weights]
    graph = ir.Graph(inputs, outputs, nodes=[node], initializers=weights, opset_imports={"": 18, DOMAIN: 1})
    feed = {value.name: named[value.name] for value in inputs}
    return ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString(), feed


def lowered(graph):
    from trifuse.plugins.lowering import lower

    model = ir.from_proto(onnx.load_from_string(graph))
    lower(model)
    return model


def run_lowered(graph, inputs, execute):
    from trifuse.engines.kernel_runtime import KernelRuntime

    return list(KernelRuntime(lowered(graph), execute).run(inputs).values())


def affinity_inputs(batch, queries, keys, channels, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (batch, queries), (batch, keys), (batch, keys, channels)
    return [*(rng.normal(size=shape).astype(dtype) for shape in shapes), np.float32(keys)]


def mlstm_inputs(hidden, lengths, weights=np.float32, state=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    batch, table_rows = len(lengths), 7
    return [
        rng.normal(size=(table_rows, hidden)).astype(state),
        rng.normal(size=(table_rows, 4 * hidden)).astype(state),
        rng.integers(table_rows, size=(max(lengths), batch), dtype=np.int32),
        np.array(lengths, np.int32),
        *(
            (rng.standard_normal((hidden, gates * hidden), np.float32) / hidden**0.5).astype(weights)
            for gates in (1, 4)
        ),
        rng.uniform(-1, 1, (batch, hidden)).astype(state),
        rng.normal(size=(batch, hidden)).astype(np.float32),
    ]


def every_variant():
    """Graphs that between them need each kernel in each type."""
    for dtype in (np.float32, np.float16):
        yield fused_alone(CONCAT_AFFINITY, affinity_inputs(2, 70, 1100, 8, dtype))
        yield fused_alone(MLSTM, mlstm_inputs(64, [2, 1], dtype, dtype))
        yield fused_alone(MLSTM, mlstm_inputs(1900, [2, 1], dtype))
    yield fused_alone(CONCAT_AFFINITY, affinity_inputs(2, 70, 1100, 3), static=False)


@cache
def _worker():
    return multiprocessing.get_context("spawn").Pool(1, os.putenv, ("TRITON_INTERPRET", "1"))


def in_interpreter(function, *arguments):
    """A kernel that hangs fails its test."""
    try:
        return _worker().apply_async(function, arguments).get(timeout=300)
    except multiprocessing.TimeoutError:
        _worker().terminate()
        _worker.cache_clear()
        raise


@contextmanager
def _within(arrays):
    """The interpreter reads and writes raw addresses, so a stray one would otherwise go unseen."""
    from triton.runtime.interpreter import interpreter_builder

    starts = np.array(sorted(array.ctypes.data for array in arrays), np.uint64)
    ends = np.array(sorted(array.ctypes.data + array.nbytes for array in arrays), np.uint64)

    def guarded(method, mask_at):
        def access(pointers, *rest, **keywords):
            addresses = pointers.data[rest[mask_at].data]
            owner = np.searchsorted(starts, addresses, "right") - 1
            assert (owner >= 0).all() and (addresses < ends[owner]).all(), "out of bounds"
            return method(pointers, *rest, **keywords)

        return access

    with mock.patch.multiple(
        interpreter_builder,
        create_masked_load=guarded(interpreter_builder.create_masked_load, 0),
        create_masked_store=guarded(interpreter_builder.create_masked_store, 1),
    ):
        yield


def interpret_in_bounds(call, inputs, outputs):
    from trifuse.plugins.interpreter import interpret

    with _within([*inputs, *outputs]):
        interpret(call, inputs, outputs)


def interpret_at_once(call, inputs, outputs):
    """Four processes run the tiled mLSTM on shared memory, as programs on a GPU would."""
    from trifuse.plugins.interpreter import interpret

    if call.plugin.name != "MLSTMTiled":
        return interpret(call, inputs, outputs)
    shared = [np.ndarray(each.shape, each.dtype, mmap.mmap(-1, each.nbytes)) for each in (*inputs, *outputs)]
    for copy, array in zip(shared, (*inputs, *outputs), strict=True):
        copy[...] = array
    children = []
    for _ in range(4):
        if not (child := os.fork()):
            try:
                interpret(call, shared[: len(inputs)], shared[len(inputs) :])
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    for output, result in zip(outputs, shared[len(inputs) :], strict=True):
        output[...] = result
    return None


def on_arbitrary_bytes(execute, call, inputs, outputs):
    """Run the kernel on zeros, on small numbers and on noise, before the run that counts."""
    rng = np.random.default_rng(0)
    for fill in (
        np.zeros_like,
        lambda like: rng.integers(1, 9, like.shape).astype(like.dtype),
        lambda like: rng.integers(256, size=like.nbytes, dtype=np.uint8).view(like.dtype).reshape(like.shape),
    ):
        execute(call, [fill(array) for array in inputs], [fill(array) for array in outputs])
    execute(call, inputs, outputs)
