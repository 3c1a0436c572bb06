"""`build`: a bundle's graph as a TensorRT engine, through Polygraphy."""

import os
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

from .bundle import MODEL, Bundle, PathLike
from .errors import BackendUnavailableError, InputError, ParityError, first_line, require
from .flavours import EXTRAS, FULL, RTX, TITLES, import_tensorrt, preferred_flavour
from .gpu import Gpu, current_gpu, require_gpu
from .isolation import TIME_LIMIT, isolated
from .plans import Plan, add_plan
from .serving import check_plan


def build_setup() -> tuple[str, Gpu | None]:
    """The flavour and the GPU that a build would use here, or an error that says what is missing."""
    flavour = preferred_flavour()
    require(EXTRAS[flavour], "polygraphy", "onnx", "cuda.bindings")
    return flavour, require_gpu() if flavour == FULL else current_gpu()


def build(path: PathLike, *, sm: int | None = None, time_limit: float = TIME_LIMIT) -> Plan:
    """Build an engine into the bundle, on full TensorRT where it is installed and else on TensorRT-RTX.

    The engine is for this machine's GPU, and is checked on it. TensorRT-RTX can also build for the
    architecture `sm` or, with no GPU here, for any; such an engine is checked at its first load.
    """
    bundle = Bundle.open(path)
    flavour, gpu = build_setup()
    if obstacle := bundle.manifest.tensorrt_obstacle:
        raise InputError(f"{bundle.path}: {obstacle}")
    for_this_gpu = gpu is not None and sm in (None, gpu.sm)
    if flavour == FULL and not for_this_gpu:
        raise BackendUnavailableError(
            f"full TensorRT builds only for the GPU that it runs on, and this machine has {gpu}; "
            "build on the device"
        )
    if gpu and for_this_gpu:
        sm = gpu.sm

    job = f"{bundle.path}: the {TITLES[flavour]} build"
    engine, version = isolated(job, time_limit, _compile, bundle, flavour, sm, for_this_gpu)
    plan = add_plan(bundle, engine, flavour, version, sm)
    if gpu and for_this_gpu:
        plan, result = check_plan(bundle, plan, gpu, time_limit)
        if not result.passed:
            raise ParityError(f"{bundle.path / plan.file}: will not be served: {result.summary}")
    return plan


def _graph_for_tensorrt(bundle: Bundle) -> bytes:
    """TensorRT would freeze an optional input at its default, so the defaults go."""
    import onnx

    model = onnx.load_from_string(bundle.read(MODEL))
    inputs = {each.name for each in model.graph.input}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in inputs:
            del model.graph.initializer[index]
    graph: bytes = model.SerializeToString()
    return graph


def _rtx_target(trt: Any, sm: int | None, for_this_gpu: bool) -> dict[str, Any]:
    if for_this_gpu or sm is None:
        return {"use_gpu": for_this_gpu}
    known = [name.removeprefix("SM") for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    if str(sm) not in known:
        raise InputError(f"TensorRT-RTX builds for SM {', '.join(known)}; SM {sm} needs full TensorRT")
    return {"compute_capabilities": [divmod(sm, 10)]}


def _compile(bundle: Bundle, flavour: str, sm: int | None, for_this_gpu: bool) -> tuple[bytes, str]:
    """Runs in a child process, so Polygraphy's global switches stay out of the caller's."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(flavour == RTX))
    os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
    trt = import_tensorrt(flavour)
    from polygraphy.backend import tensorrt_rtx
    from polygraphy.backend import trt as loaders
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    profile = loaders.Profile()
    for spec in bundle.manifest.inputs:
        if spec.dynamic_axes:
            profile.add(spec.name, spec.min, spec.opt, spec.max)
    if flavour == RTX:
        configure = tensorrt_rtx.CreateConfigRTX(profiles=[profile], **_rtx_target(trt, sm, for_this_gpu))
    else:
        configure = loaders.CreateConfig(profiles=[profile])

    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.ERROR, False
    log = StringIO()
    try:
        with redirect_stdout(log), redirect_stderr(log):
            network = loaders.network_from_onnx_bytes(_graph_for_tensorrt(bundle), strongly_typed=True)
            config = configure(*network[:2])
            config.clear_flag(trt.BuilderFlag.TF32)  # on by default, with a 10-bit mantissa
            # From TensorRT 10.6. Without it x - x may become 0, and the affinity's guard against NaN with it.
            if hasattr(trt.BuilderFlag, "STRICT_NANS"):
                config.set_flag(trt.BuilderFlag.STRICT_NANS)
            return bytes(loaders.engine_bytes_from_network(network, config)), trt.__version__
    except PolygraphyException as error:
        raise InputError(
            f"{bundle.path}: {TITLES[flavour]} cannot build this graph "
            f"({_cause(log.getvalue()) or first_line(error)}); it still runs on ONNX Runtime"
        ) from error


def _cause(log: str) -> str | None:
    """The parser's verdict if there is one, else the builder's first error."""
    # Without a GPU, TensorRT-RTX complains of the driver on every build.
    errors = [line[4:] for line in log.splitlines() if line.startswith("[E] ") and "catchCudaError" not in line]
    return next((line for line in errors if line.startswith("In node")), errors[0] if errors else None)
