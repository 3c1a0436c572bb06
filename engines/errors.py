"""Expected failures. Each message names the file, the cause and the fix."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TrifuseError(Exception):
    exit_status: int


class ParityError(TrifuseError):
    """A graph or an engine does not compute what the reference computed."""

    exit_status = 1


class InputError(TrifuseError, ValueError):
    """A file, an array or an option cannot be used."""

    exit_status = 2


class BackendUnavailableError(TrifuseError):
    """This machine lacks a package or a GPU that the job needs."""

    exit_status = 3


def is_installed(module: str) -> bool:
    """A user's own folder named `tensorrt` or `onnx` imports too, but has no origin."""
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        return False
    return spec is not None and spec.origin is not None


def install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in the trifuse checkout'


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not is_installed(module)]:
        raise BackendUnavailableError(f"{', '.join(missing)} not installed: {install_hint(extra)}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Report a library's failure to read `path` as an `InputError`.

    Parsers raise many unrelated types for a damaged file, so keep the block to the parser's call.
    """
    try:
        yield
    except TrifuseError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}; expected {expected}") from error
        raise InputError(
            f"{path}: cannot be read as {expected} ({first_line(error)}); "
            "check that it is the right file and that it is complete"
        ) from error


@contextmanager
def concerning(source: object) -> Iterator[None]:
    """Name the file in an error from code that sees only its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error})") from error
