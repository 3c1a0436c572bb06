"""Which kind of source this is, and so which converter takes it."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from torch import nn

from ..engines.bundle import PathLike
from ..engines.errors import InputError
from .draft import Draft
from .factory import module_from_factory
from .mlstm.checkpoints.stored import may_be_checkpoint
from .mlstm.convert import convert_checkpoint
from .onnx_source import convert_onnx
from .options import OF_DETECTORS, OF_NETWORKS, Options
from .program_source import convert_pt2
from .torch_source import convert_module
from .yolo import YoloDetector
from .yolo.convert import convert_darknet, convert_detector

Source = nn.Module | PathLike

_FACTORY = re.compile(r"[\w.]+:[\w.]+")
_BY_SUFFIX: dict[str, Callable[[Path, Options], Draft]] = {
    ".cfg": convert_darknet,
    ".onnx": convert_onnx,
    ".pt2": convert_pt2,
}
_FORMS = "a Darknet .cfg, an mLSTM checkpoint, an .onnx or .pt2 file, or package.module:factory"
_HINTS = {".weights": "give the .cfg as the source, and this file as --weights"}


def source_name(source: Source) -> str:
    """Without its folder, since the name travels with the bundle."""
    if isinstance(source, nn.Module):
        return type(source).__name__
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"cannot export a {type(source).__name__}; give an nn.Module, {_FORMS}")
    return Path(source).name


def _convert_module(module: nn.Module, options: Options) -> Draft:
    # On a GPU, TF32 would blur the reference.
    if any(tensor.device.type != "cpu" for tensor in chain(module.parameters(), module.buffers())):
        module = copy.deepcopy(module).cpu()
    if isinstance(module, YoloDetector):
        options.allow_only(*OF_DETECTORS, source="a YoloDetector")
        return convert_detector(module, options)
    options.allow_only(*OF_NETWORKS, source="a module")
    return convert_module(module, options)


def convert(source: Source, options: Options) -> Draft:
    if isinstance(source, nn.Module):
        return _convert_module(source, options)
    path = Path(source)
    if not path.exists():
        if not _FACTORY.fullmatch(str(source)):
            raise InputError(f"{path}: no such file; give {_FORMS}")
        return _convert_module(module_from_factory(str(source), options.weights), replace(options, weights=None))
    suffix = path.suffix.lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix](path, options)
    if may_be_checkpoint(path):
        return convert_checkpoint(path, options)
    raise InputError(f"{path}: not a source that trifuse reads; {_HINTS.get(suffix, f'give {_FORMS}')}")
