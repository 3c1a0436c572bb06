"""A loaded bundle: arrays in, arrays out, checked against the manifest."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError
from .files import Array, Arrays
from .manifest import InputSpec, Manifest, format_shape
from .runtime import Runtime

Self = TypeVar("Self", bound="Model")


def _conform(spec: InputSpec, value: ArrayLike | None) -> Array:
    if value is None:
        if spec.default is None:
            raise InputError(f"input {spec.name!r} is missing: expected {spec.dtype} {spec.shape_range}")
        return np.full(spec.min, spec.default, spec.dtype)
    array = np.asarray(value, order="C")
    # A Python number has no precision of its own to lose.
    if isinstance(value, int | float) and spec.dtype.startswith("float"):
        array = array.astype(spec.dtype)
    if array.dtype != spec.dtype or not spec.admits(array.shape):
        raise InputError(
            f"input {spec.name!r}: expected {spec.dtype} {spec.shape_range}, "
            f"got {array.dtype} {format_shape(array.shape)}"
        )
    return array


def conform(manifest: Manifest, inputs: Mapping[str, ArrayLike | None]) -> Arrays:
    """Every input of the graph, with defaults filled in, or an error that gives expected and actual."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"expected a dict such as {{{manifest.inputs[0].name!r}: array}}")
    names = [spec.name for spec in manifest.inputs]
    if unknown := [name for name in inputs if name not in names]:
        raise InputError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(names)}")
    return {spec.name: _conform(spec, inputs.get(spec.name)) for spec in manifest.inputs}


class Model:
    def __init__(self, manifest: Manifest, runtime: Runtime) -> None:
        self.manifest = manifest
        self.backend = runtime.backend
        self._runtime: Runtime | None = runtime

    def run(self, inputs: Mapping[str, ArrayLike | None]) -> Arrays:
        """The graph's outputs by name."""
        if self._runtime is None:
            raise InputError("the model is closed; load it again")
        arrays = conform(self.manifest, inputs)
        self._validate(arrays)
        return self._runtime.run(arrays)

    def _validate(self, inputs: Arrays) -> None:
        """Refuse values that the graph would turn into a wrong result."""

    def close(self) -> None:
        if self._runtime is not None:
            self._runtime.close()
            self._runtime = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
