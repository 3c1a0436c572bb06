"""Kernels in the interpreter. It gets a process of its own, since Triton either compiles or interprets."""

import mmap
import multiprocessing
import os
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np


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


def race_on_the_cpu(name, sizes, factor):
    """One of the GPU's benchmarks, with our result multiplied by `factor`."""
    import torch

    from trifuse.tools import gpu_benchmarks, gpu_races

    def launch(call, inputs, outputs):
        interpret_in_bounds(call, [each.numpy() for each in inputs], [each.numpy() for each in outputs])

    with torch.compiler.set_stance("force_eager"):
        pair = getattr(gpu_races, name)(gpu_races.Place("cpu", launch), *sizes)
        scaled = replace(pair, ours=lambda: pair.ours() * factor)
        return gpu_benchmarks.raced(scaled, None, lambda call, _: (lambda: time.sleep(0.05), call()))
