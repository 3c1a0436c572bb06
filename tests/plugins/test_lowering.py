import numpy as np
import onnx
import pytest

from trifuse.plugins import CONCAT_AFFINITY, MLSTM
from trifuse.plugins.lowering import call_of, plugin_nodes
from trifuse.plugins.nodes import NoKernelError
from trifuse.tools.sample_ops import affinity_inputs, fused_alone, lowered, mlstm_inputs


@pytest.mark.parametrize(
    ("keys", "static", "runs"),
    [(1024, True, []), (1025, True, [1024]), (16_385, True, [1024, 16_384]), (5, False, [1024, 16_384])],
)
def test_the_keys_get_as_many_merges_as_they_need_and_the_last_joins_all(keys, static, runs):
    graph, _ = fused_alone(CONCAT_AFFINITY, affinity_inputs(1, 1, keys, 1), static=static)
    merges = [call_of(node).attributes for node in plugin_nodes(lowered(graph)) if node.op_type == "AffinityMerge"]
    assert [each["run"] for each in merges] == runs
    assert [each["merged"] for each in merges] == [*runs[1:], 2**30][: len(runs)]


def test_a_large_mlstm_keeps_only_its_packed_weights():
    model = lowered(fused_alone(MLSTM, mlstm_inputs(130, [1]))[0])
    assert [node.op_type for node in model.graph] == ["MLSTMStart", "MLSTMTiled"]
    assert [tuple(each.shape) for each in model.graph.initializers.values()] == [(16, 256, 16), (64, 256, 16)]
    assert [each.name for each in model.graph.outputs] == ["h_steps", "h_final", "c_final"]


def test_what_the_kernels_cannot_take_is_refused_with_the_reason():
    with pytest.raises(NoKernelError, match="ConcatAffinity's a has the type DOUBLE"):
        lowered(fused_alone(CONCAT_AFFINITY, affinity_inputs(1, 1, 1, 1, np.float64))[0])
    model = onnx.load_from_string(fused_alone(MLSTM, mlstm_inputs(4, [1]))[0])
    model.graph.input.append(onnx.helper.make_tensor_value_info("wmh", onnx.TensorProto.FLOAT, (4, 4)))
    with pytest.raises(NoKernelError, match="the weights 'wmh' are not constant"):
        lowered(model.SerializeToString())
