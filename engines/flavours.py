"""The two flavours of TensorRT, by their module names. Only this file imports them."""

import importlib
from typing import Any

from .errors import BackendUnavailableError, first_line, install_hint, is_installed

FULL = "tensorrt"
RTX = "tensorrt_rtx"

TITLES = {FULL: "TensorRT", RTX: "TensorRT-RTX"}
EXTRAS = {FULL: "tensorrt", RTX: "rtx"}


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
