"""`load`: choose a backend for a bundle and open it there."""

import warnings
from collections.abc import Sequence
from typing import Any

from .bundle import ENGINES, MODEL, Bundle, PathLike
from .detector import Detector
from .encoder import Encoder
from .errors import InputError, TrifuseError
from .gpu import current_gpu
from .model import Model
from .runtime import OnnxRuntime, Runtime
from .serving import checked_runtime

BACKENDS = ("onnxruntime", "tensorrt")

_CLASSES: dict[str, type[Model]] = {"tensors": Model, "encoder": Encoder, "detector": Detector}


def require_known(backend: str, known: Sequence[str] = BACKENDS) -> None:
    if backend not in ("auto", *known):
        raise InputError(f"no backend named {backend!r}; choose auto, {', '.join(known[:-1])} or {known[-1]}")


def _runtime(bundle: Bundle, backend: str, cuda_graphs: bool) -> Runtime:
    if backend == "tensorrt":
        return checked_runtime(bundle, cuda_graphs=cuda_graphs)
    if backend == "auto" and any(bundle.path.glob(f"{ENGINES}/*.plan")) and current_gpu():
        try:
            return checked_runtime(bundle, cuda_graphs=cuda_graphs)
        except TrifuseError as error:
            warnings.warn(f"running on ONNX Runtime, because {error}", stacklevel=3)
    return OnnxRuntime(bundle.read(MODEL))


def load(path: PathLike, backend: str = "auto", *, cuda_graphs: bool = True) -> Any:
    """Open a bundle as a `Detector`, an `Encoder` or a plain `Model`, by its kind.

    `auto` takes an engine that has passed `check` on this GPU, checking it first if need be, and otherwise
    ONNX Runtime. A backend asked for by name runs or raises. Turn `cuda_graphs` off if another thread may
    synchronise the whole GPU during a run, which CUDA refuses while a graph is captured.
    """
    require_known(backend)
    bundle = Bundle.open(path)
    return _CLASSES[bundle.manifest.kind](bundle.manifest, _runtime(bundle, backend, cuda_graphs))
