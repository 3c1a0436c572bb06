"""The GPU of this machine, if it has one."""

from dataclasses import dataclass
from typing import Any

from .errors import BackendUnavailableError, first_line, require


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


def require_gpu() -> Gpu:
    require("rtx", "cuda.bindings")
    try:
        from cuda.bindings import runtime

        driver = cuda_result(runtime.cudaDriverGetVersion())
        status, device = runtime.cudaGetDevice()
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailableError(f"CUDA does not load ({first_line(error)})") from error
    if not driver:
        raise BackendUnavailableError("this machine has no NVIDIA driver")
    if status.name == "cudaErrorInsufficientDriver":
        raise BackendUnavailableError(
            f'the driver is older than cuda-bindings needs: run `pip install "cuda-bindings=={driver // 1000}.*"`'
        )
    if int(status):
        raise BackendUnavailableError(f"no NVIDIA GPU is usable here ({status.name})")
    properties = cuda_result(runtime.cudaGetDeviceProperties(device))
    return Gpu(properties.name.decode(), 10 * properties.major + properties.minor, driver)


def current_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except BackendUnavailableError:
        return None
