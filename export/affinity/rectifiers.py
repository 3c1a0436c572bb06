"""max(x, 0), in each way that it is written."""

import numpy as np
import onnx_ir as ir

from .linear import op_type, operands, uniform

_KEEPS_POSITIVE = {"Greater": True, "GreaterOrEqual": True, "Less": False, "LessOrEqual": False}


def _sign_test(mask: ir.Value, x: ir.Value) -> tuple[bool, list[ir.Value]] | None:
    """Whether `mask` is true where x is positive or where it is negative, and the values that lead to it."""
    node = mask.producer()
    if node is None:
        return None
    kind, inputs = op_type(node), operands(node)
    if kind in ("Cast", "Not") and (inner := _sign_test(inputs[0], x)):
        return inner[0] == (kind == "Cast"), [*inner[1], mask]
    if kind in _KEEPS_POSITIVE and inputs[0] is x and uniform(inputs[1]) == 0:
        return _KEEPS_POSITIVE[kind], [mask]
    return None


def rectified(node: ir.Node) -> tuple[ir.Value, list[ir.Value]] | None:
    """x, and any masks that the node reads beside it."""
    kind, inputs = op_type(node), operands(node)
    if kind == "Relu" or (kind == "LeakyRelu" and node.attributes.get_float("alpha", 0.01) == 0):
        return inputs[0], []
    if kind == "Clip":
        x, low, high, *_ = *node.inputs, None, None
        is_unbounded = high is None or (uniform(high) or 0) >= np.finfo(np.float32).max
        return (inputs[0], []) if uniform(low) == 0 and is_unbounded else None
    if kind not in ("Max", "Mul", "Where") or len(inputs) != (3 if kind == "Where" else 2):
        return None
    for x, other in (inputs[-2:], inputs[:-3:-1]):
        if kind == "Max" and uniform(other) == 0:
            return x, []
        if kind == "Mul" and (test := _sign_test(other, x)) and test[0]:
            return x, test[1]
        if (
            kind == "Where"
            and uniform(other) == 0
            and (test := _sign_test(inputs[0], x))
            and test[0] == (x is inputs[1])
        ):
            return x, test[1]
    return None
