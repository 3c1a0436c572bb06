"""The builder's timings of its own kernels, kept in the user's cache so that later builds reuse them."""

from contextlib import suppress
from typing import Any

from .errors import InputError
from .files import replacing, sha256


class TimingCache:
    """A cache that cannot be read or written costs only time. Polygraphy's own would fail the build."""

    def __init__(self, config: Any, machine: str) -> None:
        """`machine` names what the timings hold for: TensorRT's version, the GPU and its driver."""
        from platformdirs import user_cache_path

        self._path = user_cache_path("trifuse") / f"timings-{sha256(machine.encode())[:16]}"
        # The configuration only borrows a cache, so this object must outlive the build.
        self._cache = config.create_timing_cache(self._stored()) or config.create_timing_cache(b"")
        if not config.set_timing_cache(self._cache, ignore_mismatch=False):
            self._cache = config.create_timing_cache(b"")
            config.set_timing_cache(self._cache, ignore_mismatch=False)

    def _stored(self) -> bytes:
        try:
            digest, _, timings = self._path.read_bytes().partition(b"\n")
        except OSError:
            return b""
        return timings if digest == sha256(timings).encode() else b""

    def save(self) -> None:
        timings = bytes(self._cache.serialize())
        with suppress(InputError), replacing(self._path) as file:
            file.write(sha256(timings).encode() + b"\n" + timings)
