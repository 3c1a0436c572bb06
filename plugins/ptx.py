"""A kernel as the PTX that an engine stores and the GPU launcher loads. Compiling needs no GPU."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .launch import Call
from .nodes import NoKernelError

# TensorRT never raises a kernel's limit above CUDA's default.
SHARED_MEMORY_LIMIT = 48 * 1024

# The oldest PTX ISA that has each architecture, from CUDA 12 on: a driver refuses one newer than itself.
PTX_VERSIONS = {75: 80, 80: 80, 86: 80, 87: 80, 89: 80, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}

_POINTERS = {"float32": "*fp32", "float16": "*fp16", "int32": "*i32"}
_WARP = 32


@dataclass(frozen=True)
class Ptx:
    entry: str
    text: str
    threads: int
    shared_memory: int


def signature(call: Call) -> dict[str, str]:
    """The kernel's arguments in the order in which TensorRT passes them, with their Triton types."""
    plugin, launch = call.plugin, call.launch
    arguments = [
        *((name, _POINTERS[each.dtype]) for name, each in zip(plugin.inputs, call.inputs, strict=True)),
        *((name, "i32") for name in launch.scalars),
        *((name, _POINTERS[each.dtype]) for name, each in zip(plugin.outputs, launch.outputs, strict=True)),
    ]
    if (described := [*(name for name, _ in arguments), *launch.constants]) != plugin.kernel.arg_names:
        raise TypeError(f"{plugin.name} is described with {described}, but takes {plugin.kernel.arg_names}")
    return dict(arguments)


def compile_call(call: Call, sm: int) -> Ptx:
    if sm not in PTX_VERSIONS:
        raise NoKernelError(f"the kernels compile for SM {', '.join(map(str, PTX_VERSIONS))}, not SM {sm}")
    launch = call.launch
    arguments, constants = tuple(signature(call).items()), tuple(launch.constants.items())
    return _compile(call.plugin.kernel, arguments, constants, launch.warps, launch.stages, sm)


@cache
def _compile(
    kernel: Any,
    arguments: tuple[tuple[str, str], ...],
    constants: tuple[tuple[str, int], ...],
    warps: int,
    stages: int,
    sm: int,
) -> Ptx:
    # Tensors start on 16 bytes at least. Unless it is told so, Triton loads one number at a time.
    aligned = {(index,): [["tt.divisibility", 16]] for index, (_, kind) in enumerate(arguments) if kind != "i32"}
    types = dict(arguments) | {name: "constexpr" for name, _ in constants}
    options = {"num_warps": warps, "num_stages": stages, "ptx_version": PTX_VERSIONS[sm], "enable_fp_fusion": True}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it holds this machine's paths
        source = ASTSource(kernel, types, dict(constants), aligned)
        try:
            compiled = triton.compile(source, GPUTarget("cuda", sm, _WARP), options)
        except (triton.TritonError, RuntimeError) as error:
            raise NoKernelError(
                f"Triton {triton.__version__} cannot compile {source.name} for SM {sm}; try a later Triton"
            ) from error
    facts = compiled.metadata
    if facts.shared > SHARED_MEMORY_LIMIT:
        if stages > 1:
            return _compile(kernel, arguments, constants, warps, stages - 1, sm)
        raise NoKernelError(f"{facts.name} needs {facts.shared} bytes of shared memory on SM {sm}")
    text = _without_hidden_arguments(compiled.asm["ptx"], facts.name, len(arguments))
    # Variants of one kernel can meet in one engine, so each gets a name of its own.
    entry = f"{facts.name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return Ptx(entry, re.sub(rf"\b{facts.name}(?=\b|_param_)", entry, text), facts.num_warps * _WARP, facts.shared)


def _without_hidden_arguments(text: str, name: str, declared: int) -> str:
    """Triton appends pointers to scratch memory of its own, which TensorRT knows nothing of."""
    header = re.search(rf"\.entry {name}\(([^)]*)\)", text)
    assert header is not None
    text = text[: header.start(1)] + ",".join(header[1].split(",")[:declared]) + "\n" + text[header.end(1) :]
    if any(int(index) >= declared for index in re.findall(rf"{name}_param_(\d+)", text)):
        raise NoKernelError(f"{name} uses Triton's scratch memory")
    return text
