"""What each kind of source is converted to, before it is written and checked as a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..engines.bundle import Case
from ..engines.errors import InputError
from ..engines.manifest import InputSpec, Kind, Manifest, OutputSpec, Site, Vocabulary
from ..engines.metrics import TENSOR_TOLERANCE

_PROTOBUF_LIMIT = 2**31 - 2**24


@dataclass(frozen=True)
class Draft:
    kind: Kind
    model: ir.Model
    inputs: Sequence[InputSpec]
    cases: Sequence[Case]
    sites: Sequence[Site]
    tolerances: Mapping[str, float] | None = None  # by default, TENSOR_TOLERANCE for every output
    labels: tuple[str, ...] | None = None
    vocabulary: Vocabulary | None = None
    tensorrt_obstacle: str | None = None

    def manifest(self, source: str) -> Manifest:
        outputs = tuple(_output_spec(value) for value in self.model.graph.outputs)
        return Manifest(
            kind=self.kind,
            source=source,
            inputs=tuple(self.inputs),
            outputs=outputs,
            tolerances=dict(self.tolerances or {output.name: TENSOR_TOLERANCE for output in outputs}),
            sites=tuple(self.sites),
            labels=self.labels,
            vocabulary=self.vocabulary,
            tensorrt_obstacle=self.tensorrt_obstacle,
        )

    def serialise(self) -> bytes:
        model = self.model
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
        passes.NameFixPass()(model)
        # The exporter's notes hold stack traces, with the paths of the machine that it ran on.
        passes.ClearMetadataAndDocStringPass()(model)
        model.producer_name, model.producer_version = "trifuse", None
        size = sum(each.const_value.nbytes for each in model.graph.initializers.values() if each.const_value)
        if size > _PROTOBUF_LIMIT:
            raise InputError(f"the weights take {size / 2**30:.1f} GiB, and a bundle holds under 2 GiB")
        data: bytes = ir.to_proto(model).SerializeToString()
        onnx.checker.check_model(data)
        return data


def _output_spec(value: ir.Value) -> OutputSpec:
    assert value.name is not None and value.dtype is not None
    shape = tuple(size if isinstance(size, int) else size.value for size in value.shape or ())
    return OutputSpec(value.name, value.dtype.numpy().name, shape)
