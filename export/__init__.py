"""Turn a trained model into a bundle."""

from ..engines.errors import require

require("export", "torch", "onnx", "onnx_ir", "onnxscript")

from .pipeline import Exported, export  # noqa: E402

__all__ = ["Exported", "export"]
