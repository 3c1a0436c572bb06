"""The two flavours of TensorRT, by their module names. Only this file imports them."""

import importlib
from typing import Any

from .errors import BackendUnavailableError, first_line, install_hint, is_installed

FULL = "tensorrt"
RTX = "tensorrt_rtx"

TITLES = {FULL: "TensorRT", RTX: "TensorRT-RTX"}
EXTRAS = {FULL: "tensorrt", RTX: "rtx"}

# Ahead-of-time plugins arrived in 10.9, and have a known fault in 10.14.
PLUGINS_FROM = (10, 15)


def preferred_flavour() -> str:
    for flavour in (FULL, RTX):
        if is_installed(flavour):
            return flavour
    raise BackendUnavailableError(
        f"neither TensorRT nor TensorRT-RTX is installed: {install_hint('rtx')}, or take the extra `tensorrt`"
    )


def import_tensorrt(flavour: str) -> Any:
    try:
        return importlib.import_module(flavour)
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(
            f"{TITLES[flavour]} does not import ({first_line(error)}): {install_hint(EXTRAS[flavour])}"
        ) from error


def require_plugin_support(flavour: str, version: str) -> None:
    if flavour == RTX:
        raise BackendUnavailableError("TensorRT-RTX takes no plugins")
    if tuple(map(int, version.split(".")[:2])) < PLUGINS_FROM:
        needed = ".".join(map(str, PLUGINS_FROM))
        raise BackendUnavailableError(f"the plugins need TensorRT {needed} or later, and this is {version}")


def import_plugin_module() -> Any:
    return importlib.import_module(f"{FULL}.plugin")
