"""Fused ops alone, on seeded data. As a program, this runs every kernel once on the GPU, for compute-sanitizer."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from ..engines.files import Array, Arrays
from ..engines.gpu import require_gpu
from ..engines.kernel_runtime import Execute, KernelRuntime
from ..engines.launcher import Launcher
from ..plugins import CONCAT_AFFINITY, DOMAIN, MLSTM, Contract
from ..plugins.lowering import lower


def affinity_inputs(
    batch: int, queries: int, keys: int, channels: int, dtype: DTypeLike = np.float32, seed: int = 0
) -> list[Array]:
    rng = np.random.default_rng(seed)
    shapes = (batch, queries), (batch, keys), (batch, keys, channels)
    return [*(rng.normal(size=shape).astype(dtype) for shape in shapes), np.array(keys, np.float32)]


def mlstm_inputs(
    hidden: int, lengths: Sequence[int], weights: DTypeLike = np.float32, state: DTypeLike = np.float32
) -> list[Array]:
    rng = np.random.default_rng(0)
    batch, table_rows = len(lengths), 26
    wmh, wh = (rng.standard_normal((hidden, gates * hidden), np.float32) / hidden**0.5 for gates in (1, 4))
    return [
        rng.normal(size=(table_rows, hidden)).astype(state),
        rng.normal(size=(table_rows, 4 * hidden)).astype(state),
        rng.integers(table_rows, size=(max(lengths), batch), dtype=np.int32),
        np.array(lengths, np.int32),
        wmh.astype(weights),
        wh.astype(weights),
        rng.uniform(-1, 1, (batch, hidden)).astype(state),
        rng.normal(size=(batch, hidden)).astype(np.float32),
    ]


def fused_alone(contract: Contract, arrays: Sequence[Array], *, static: bool = True) -> tuple[bytes, Arrays]:
    """A graph of one fused node with the types of `arrays`, and its inputs. An mLSTM's weights are constant."""
    feed = {each.name: np.asarray(array) for each, array in zip(contract.inputs, arrays, strict=True)}
    values = {
        name: ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape if static else (None,) * array.ndim)
        for name, array in feed.items()
    }
    weights = [values[name] for name in ("wmh", "wh") if name in values]
    for weight in weights:
        weight.const_value = ir.tensor(feed.pop(str(weight.name)), name=weight.name)
    outputs = [ir.Value(name=each.name) for each in contract.outputs]
    node = ir.node(contract.name, list(values.values()), domain=DOMAIN, outputs=outputs)
    inputs = [values[name] for name in feed]
    graph = ir.Graph(inputs, outputs, nodes=[node], initializers=weights, opset_imports={"": 18, DOMAIN: 1})
    return ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString(), feed


def lowered(graph: bytes) -> ir.Model:
    model = ir.from_proto(onnx.load_from_string(graph))
    lower(model)
    return model


def run_lowered(graph: bytes, inputs: Arrays, execute: Execute) -> list[Array]:
    return list(KernelRuntime(lowered(graph), execute).run(inputs).values())


def every_variant(hidden: int) -> Iterator[tuple[bytes, Arrays]]:
    """Graphs that between them take each kernel through each type and each shape of tile."""
    yield fused_alone(CONCAT_AFFINITY, affinity_inputs(2, 70, 1100, 3), static=False)
    for dtype in (np.float32, np.float16):
        yield fused_alone(CONCAT_AFFINITY, affinity_inputs(2, 70, 1100, 8, dtype))
        yield fused_alone(MLSTM, mlstm_inputs(64, [2, 1], dtype, dtype))
        for lengths in ([3], [3, 1, 2], [2] * 64 + [1]):
            yield fused_alone(MLSTM, mlstm_inputs(hidden, lengths, dtype))


if __name__ == "__main__":
    launcher = Launcher(require_gpu())
    for variant in every_variant(hidden=100):
        run_lowered(*variant, launcher.run)
