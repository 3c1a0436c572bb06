"""The GPU of this machine, if it has one."""

from dataclasses import dataclass
from typing import Any

from .errors import BackendUnavailableError, first_line, require


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    driver: int
    ordinal: int = 0

    def __str__(self) -> str:
        return f"{self.name} (SM {self.sm}, CUDA driver {self.driver // 1000}.{self.driver % 1000 // 10})"


def cuda_driver() -> Any:
    """The driver API, since the runtime API knows nothing of a context that an application made."""
    from cuda.bindings import driver

    return driver


def cuda_result(returned: tuple[Any, ...]) -> Any:
    """cuda-bindings gives a status, then the call's value if it has one."""
    status, *values = returned
    if int(status):
        raise BackendUnavailableError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def require_gpu() -> Gpu:
    """The GPU of the calling thread's CUDA context, or the first one if it has none."""
    require("rtx", "cuda.bindings")
    try:
        cuda = cuda_driver()
        (status,) = cuda.cuInit(0)
    except ImportError as error:
        raise BackendUnavailableError(f"cuda-bindings does not import ({first_line(error)})") from error
    except RuntimeError as error:
        raise BackendUnavailableError("this machine has no NVIDIA driver") from error
    if int(status):
        raise BackendUnavailableError(f"no NVIDIA GPU is usable here ({status.name})")
    has_context = int(cuda_result(cuda.cuCtxGetCurrent()))
    device = cuda_result(cuda.cuCtxGetDevice() if has_context else cuda.cuDeviceGet(0))
    major, minor = (
        cuda_result(cuda.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = cuda_result(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, cuda_result(cuda.cuDriverGetVersion()), int(device))


def current_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except BackendUnavailableError:
        return None
