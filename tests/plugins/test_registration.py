"""NVIDIA's real `tensorrt.plugin` and plugin registry. The builder is absent, so nothing is built."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from stand_in_support import TESTS, run_test_in_child
from trifuse.tools.sample_ops import every_variant, lowered

# What the bindings import from the libraries that the lean runtime lacks.
MISSING = (
    "createInferBuilder_INTERNAL createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL "
    "getBuilderPluginRegistry getNvOnnxParserVersion initLibNvInferPlugins"
)
SM = 90


@pytest.fixture(params=["10.15.1.29", "10.16.1.11", "11.4.0.106"])
def environment(request, tmp_path):
    """One in which `import tensorrt.plugin` gives NVIDIA's."""
    installed, major = Path(sys.prefix, "tensorrt", request.param), request.param.split(".")[0]
    if not installed.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the bindings that `make test` installs")
    (tmp_path / "tensorrt").symlink_to(installed / "tensorrt_bindings")
    (tmp_path / f"libnvinfer.so.{major}").symlink_to(installed / f"tensorrt_lean_libs/libnvinfer_lean.so.{major}")
    source = "".join(f"void *{name}(void) {{ return 0; }}" for name in MISSING.split())
    for library in ("libnvonnxparser", "libnvinfer_plugin"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"{library}.so.{major}"]
        subprocess.run(command, input=source, text=True, check=True)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(TESTS)]), "LD_LIBRARY_PATH": str(tmp_path)}


def create(trt, node):
    """As the ONNX parser does: an int attribute is one int32, and only those that the creator lists are passed."""
    assert node.attributes["aot"].value == 1
    namespace, version = (node.attributes[name].value for name in ("plugin_namespace", "plugin_version"))
    creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
    values = {field.name: np.array([node.attributes[field.name].value], np.int32) for field in creator.field_names}
    assert set(node.attributes) - set(values) == {"aot", "plugin_namespace", "plugin_version"}
    fields = [trt.PluginField(name, value, trt.PluginFieldType.INT32) for name, value in values.items()]
    request = trt.QuickPluginCreationRequest.STRICT_AOT
    return creator.create_plugin(
        node.op_type, namespace, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD, request
    )


class Number:
    """Only the builder can make shape expressions. These stand in for them, and are computed at once."""

    def __init__(self, value):
        self.value = value

    @classmethod
    def operation(cls, kind, left, right):
        a, b = left.value, right.value
        return cls({"SUM": a + b, "SUB": a - b, "PROD": a * b, "FLOOR_DIV": a // (b or 1)}[kind.name])


class Scalars(dict):
    """In place of the builder's list of a kernel's extra arguments."""


def as_the_builder_would(trt, plugin, call):
    """The output shapes, launch sizes, scalars and kernel that NVIDIA's plugin class gives for `call`."""
    launch, expressions = call.launch, SimpleNamespace(constant=Number, operation=Number.operation)
    descriptions = []
    for tensor in (*call.inputs, *launch.outputs):
        descriptions.append(description := trt.DynamicPluginTensorDesc())
        description.desc.type, description.desc.format = getattr(trt, tensor.dtype), trt.TensorFormat.LINEAR
    inputs, sizes, scalars = [list(map(Number, each.shape)) for each in call.inputs], SimpleNamespace(), Scalars()
    with (
        mock.patch.multiple(trt, IDimensionExpr=Number, DimsExprs=lambda length: [None] * length),
        mock.patch.object(trt.plugin._tensor.SymExprImpl, "expr", None, create=True),
    ):
        shapes = plugin.get_output_shapes(inputs, [], expressions)
        plugin.set_tactic(0)
        plugin.get_launch_params(inputs, descriptions, len(inputs), sizes, scalars, expressions)
        plain = [each.desc for each in descriptions]
        return (
            [tuple(size.value for size in shape) for shape in shapes],
            {name: size.expr.value for name, size in vars(sizes).items()},
            [scalars[index].expr.value for index in range(scalars.nbSymExprs)],
            plugin.get_kernel(plain[: len(inputs)], plain[len(inputs) :]),
        )


def register_and_create_every_plugin():
    import tensorrt as trt

    from trifuse.engines.flavours import import_plugin_module
    from trifuse.plugins.launch import Tensor
    from trifuse.plugins.lowering import PLUGINS, call_of, plugin_nodes
    from trifuse.plugins.ptx import compile_call
    from trifuse.plugins.registration import register

    register(trt, import_plugin_module(), SM)
    nodes = [node for graph, _ in every_variant(100) for node in plugin_nodes(lowered(graph))]
    assert {node.op_type for node in nodes} == set(PLUGINS)
    for node in nodes:
        plugin, inputs = create(trt, node), call_of(node).inputs
        types = plugin.get_output_data_types(
            [getattr(trt, each.dtype) for each in inputs], [len(each.shape) for each in inputs]
        )
        assert [np.dtype(trt.nptype(each)) for each in types] == [each.dtype.numpy() for each in node.outputs]

        call = call_of(node, [Tensor(each.dtype, (131, 1201, 37)[: len(each.shape)]) for each in inputs])
        launch, ptx = call.launch, compile_call(call_of(node), SM)
        shapes, sizes, scalars, kernel = as_the_builder_would(trt, plugin, call)
        assert shapes == [each.shape for each in launch.outputs]
        one_axis = dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
        assert sizes == {
            "grid_x": launch.programs,
            "block_x": ptx.threads,
            "shared_mem": ptx.shared_memory,
            **one_axis,
        }
        assert scalars == list(launch.scalars.values())
        assert kernel == (ptx.entry, ptx.text.encode())


def test_tensorrt_creates_each_plugin_from_its_node_and_gets_its_launch(environment):
    run_test_in_child(register_and_create_every_plugin, environment, {})
