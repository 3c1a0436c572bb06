"""The GPU of this machine, if it has one."""

from dataclasses import dataclass
from typing import Any

from .errors import BackendUnavailableError


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    driver: int

    def __str__(self) -> str:
        return f"{self.name} (SM {self.sm}, CUDA driver {self.driver // 1000}.{self.driver % 1000 // 10})"


def cuda_result(returned: tuple[Any, ...]) -> Any:
    """cuda-bindings gives a status, then the call's value if it has one."""
    status, *values = returned
    if int(status):
        raise BackendUnavailableError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def current_gpu() -> Gpu | None:
    """None without a device, a driver or cuda-bindings."""
    try:
        from cuda.bindings import runtime

        properties = cuda_result(runtime.cudaGetDeviceProperties(cuda_result(runtime.cudaGetDevice())))
        driver = cuda_result(runtime.cudaDriverGetVersion())
    except (ImportError, RuntimeError, BackendUnavailableError):
        return None
    return Gpu(properties.name.decode(), 10 * properties.major + properties.minor, driver)
