"""A detector's network in int8, as Q/DQ nodes that ONNX Runtime and TensorRT both read."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx_ir as ir

from ...engines.files import Arrays
from ...plugins import DOMAIN
from ..graphs import serialised
from ..tracing import quiet

_QUANTISED = ["Conv", "LeakyRelu", "Relu", "Clip", "Add", "Concat", "MaxPool", "Resize", "Slice", "Split"]


def _around_decoding(graph: ir.Graph) -> list[str]:
    """The nodes from each head's last convolution on. A logit needs more than 8 bits, and a box far more."""
    heads = [node for node in graph if node.domain == DOMAIN]
    kept, pending = set(heads), list(heads)
    while pending:
        earlier = [node for node in pending.pop().predecessors() if node not in kept]
        kept.update(earlier)
        pending += [node for node in earlier if node.op_type != "Conv"]
    pending = list(heads)
    while pending:
        pending += (later := [node for node in pending.pop().successors() if node not in kept])
        kept.update(later)
    return [str(node.name) for node in kept]


def quantised(model: ir.Model, feeds: Iterable[Arrays]) -> ir.Model:
    from onnxruntime import quantization

    remaining = iter(feeds)
    with tempfile.TemporaryDirectory(prefix="trifuse-") as folder, quiet():
        source, result = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(serialised(model))
        quantization.quantize_static(
            source,
            result,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            op_types_to_quantize=_QUANTISED,
            nodes_to_exclude=_around_decoding(model.graph),
            per_channel=True,
            # ONNX Runtime leaves a layer in fp32 if a signed input has several readers. `build` makes them signed.
            activation_type=quantization.QuantType.QUInt8,
            # CPUs without VNNI saturate on full 8-bit weights.
            reduce_range=True,
            extra_options={"QuantizeBias": False},  # TensorRT takes no bias in integers
        )
        return ir.from_proto(onnx.load(result))
