"""Lengths of axes as products, so that a proof about strides holds at every dynamic shape."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import onnx_ir as ir
import sympy


class NotExactError(Exception):
    """Why a block that looks like ours must stay as it is."""


UNKNOWN_SHAPES = "the graph does not show the shapes of its pairs; fix the input's shape, or export the module"


@dataclass(frozen=True)
class Size:
    """`number` times some lengths that are known only by their expression, such as `floor(height/2)`."""

    number: int
    symbols: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.number)

    def __mul__(self, other: "Size") -> "Size":
        return (
            Size(self.number * other.number, tuple(sorted(self.symbols + other.symbols)))
            if self and other
            else ZERO
        )

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if it is whole at every shape."""
        left = list(self.symbols)
        for symbol in other.symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        return None if self.number % other.number else Size(self.number // other.number, tuple(left))

    @property
    def fixed(self) -> int:
        if self.symbols:
            raise NotExactError("its weights meet an axis whose length can vary")
        return self.number

    def at(self, lengths: Mapping[str, int]) -> int | None:
        """Given the lengths of the inputs' axes by name."""
        try:
            factors = [ir.SymbolicDim(symbol).evaluate(lengths) for symbol in self.symbols]
        except ValueError:  # not an expression
            return None
        known = [factor for factor in factors if isinstance(factor, int)]
        return self.number * math.prod(known) if len(known) == len(factors) else None


ZERO, ONE = Size(0), Size(1)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


def _one_floor(argument: sympy.Expr) -> sympy.Expr:
    """⌊(⌊u⌋ + b)/n⌋ = ⌊(u + b)/n⌋, so two strided layers and one division by 4 give the same expression."""
    shift, rest = sympy.expand(argument).as_coeff_Add()
    scale, inner = rest.as_coeff_Mul()
    if isinstance(inner, sympy.floor) and scale.p == 1 and (shift / scale).is_Integer:
        return _one_floor(scale * inner.args[0] + shift)
    return sympy.floor(rest + shift % 1) + sympy.floor(shift)


def _as_floor(argument: sympy.Expr) -> sympy.Expr:
    """⌈u/n⌉ = ⌊(u + n − 1)/n⌋"""
    return sympy.floor(argument + 1 - 1 / sympy.denom(sympy.together(argument)))


@lru_cache(maxsize=4096)
def _parsed(size: ir.SymbolicDim) -> Size:
    try:
        expression: sympy.Expr = size._expr
    except ValueError:
        return Size(1, (str(size),))
    expression = expression.replace(sympy.ceiling, _as_floor).replace(sympy.floor, _one_floor)
    number, rest = sympy.factor(expression).as_coeff_Mul()
    powers = {} if rest == 1 else rest.as_powers_dict()
    if not all(each.is_Integer and each > 0 for each in (number, *map(sympy.S, powers.values()))):
        return Size(1, (str(expression),))
    return Size(int(number), tuple(sorted(str(base) for base, power in powers.items() for _ in range(power))))


def shape_of(value: ir.Value) -> list[Size]:
    """An axis with no name equals no other."""
    if value.shape is None or 0 in value.shape.dims:
        raise NotExactError(UNKNOWN_SHAPES)
    return [
        Size(size)
        if isinstance(size, int)
        else _parsed(size)
        if size.value
        else Size(1, (f"?{id(value)}.{axis}",))
        for axis, size in enumerate(value.shape)
    ]


def elements(value: ir.Value) -> Size:
    return product(shape_of(value))
