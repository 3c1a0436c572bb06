"""Load and run bundles, and build their TensorRT engines. Nothing here imports PyTorch."""

from .builder import build
from .detector import Detections, Detector
from .embeddings import Embeddings, State
from .emission import emit
from .encoder import Encoder
from .errors import BackendUnavailableError, InputError, ParityError, TrifuseError
from .loader import load
from .model import Model

__all__ = [
    "BackendUnavailableError",
    "Detections",
    "Detector",
    "Embeddings",
    "Encoder",
    "InputError",
    "Model",
    "ParityError",
    "State",
    "TrifuseError",
    "build",
    "emit",
    "load",
]
