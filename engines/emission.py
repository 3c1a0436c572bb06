"""`build --emit`: the lowered graph and the PTX of its kernels, as files. Needs no TensorRT and no GPU."""

import json
from pathlib import Path

from .bundle import Bundle, PathLike
from .errors import InputError, reading, writing
from .files import replacing
from .gpu import current_gpu
from .graphs import lowered_graph, require_triton
from .isolation import TIME_LIMIT, isolated

GRAPH = "lowered.onnx"
INDEX = "launches.json"
_FORMAT = "trifuse launches"


def emit(path: PathLike, folder: PathLike, *, sm: int | None = None, time_limit: float = TIME_LIMIT) -> list[Path]:
    """Write what TensorRT would get for the architecture `sm`, by default this GPU's. Gives the files."""
    bundle, target = Bundle.open(path), Path(folder)
    if sm is None:
        if (gpu := current_gpu()) is None:
            raise InputError("there is no GPU here to take the architecture from; name one, as in --sm 90")
        sm = gpu.sm
    earlier = _earlier_kernels(target)
    require_triton()
    files = isolated(f"{bundle.path}: compiling the kernels", time_limit, _files, bundle, sm)
    for name, content in files.items():
        with replacing(target / name) as file:
            file.write(content)
    for stale in earlier:
        if stale.name not in files:
            with writing(stale):
                stale.unlink()
    return [target / name for name in files]


def _earlier_kernels(folder: Path) -> list[Path]:
    with writing(folder):
        if not folder.exists() or not any(folder.iterdir()):
            return []
    if (folder / INDEX).exists():
        with reading(folder / INDEX, "the index of an earlier --emit"):
            index = json.loads((folder / INDEX).read_bytes())
            if index["format"] == _FORMAT:
                listed = {launch["ptx"] for launch in index["launches"]}
                return [file for file in folder.glob("*.ptx") if file.name in listed]
    raise InputError(f"{folder}: holds files that --emit did not write; choose a new or empty folder")


def _files(bundle: Bundle, sm: int) -> dict[str, bytes]:
    with lowered_graph(bundle) as model:
        import onnx_ir as ir

        from ..plugins.lowering import call_of, plugin_nodes
        from ..plugins.ptx import PTX_VERSIONS, compile_call, signature

        if sm not in PTX_VERSIONS:
            raise InputError(f"--sm {sm}: the kernels compile for SM {', '.join(map(str, PTX_VERSIONS))}")
        files, launches = {GRAPH: ir.to_proto(model).SerializeToString()}, []
        for node in plugin_nodes(model):
            call = call_of(node)
            ptx = compile_call(call, sm)
            files[f"{ptx.entry}.ptx"] = ptx.text.encode()
            launches.append(
                {
                    "node": node.name,
                    "plugin": node.op_type,
                    "ptx": f"{ptx.entry}.ptx",
                    "entry": ptx.entry,
                    "arguments": signature(call),
                    "threads": ptx.threads,
                    "shared_memory": ptx.shared_memory,
                }
            )
    # First, so that a folder left half written is still known as ours.
    return {INDEX: json.dumps({"format": _FORMAT, "sm": sm, "launches": launches}, indent=1).encode()} | files
