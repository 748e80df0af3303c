"""The quantity and semver functions that Kubernetes adds to CEL.

The runtime has no opaque types, so an expression is checked against one environment, where these are distinct types
as on the API server, and run in another, where they are bytes in a canonical form.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from earmark.api import quantity

_SEMVER = re.compile(r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")
_T = cel.Type


def encode_quantity(value: str | Fraction) -> bytes:
    return f"q{quantity.parse(value) if isinstance(value, str) else value}".encode()


def encode_semver(text: str) -> bytes:
    if len(text) > 64 or not _SEMVER.fullmatch(text):
        raise ValueError(f"{text[:40]!r} is not a semantic version such as 8.9.0")
    return f"v{text.partition('+')[0]}".encode()


def _number(value: bytes | int) -> Fraction:
    if isinstance(value, int):
        return Fraction(value)
    if not value.startswith(b"q"):
        raise ValueError("not a quantity")
    return Fraction(value[1:].decode())


def _precedence(value: bytes) -> tuple[Any, ...]:
    match = _SEMVER.fullmatch(value[1:].decode()) if value.startswith(b"v") else None
    if not match:
        raise ValueError("not a version")
    prerelease = [(0, int(part)) if part.isdigit() else (1, part) for part in match[4].split(".")] if match[4] else []
    return int(match[1]), int(match[2]), int(match[3]), not prerelease, prerelease


def _compare(left: bytes, right: bytes) -> int:
    key: Callable[[bytes], Any] = _number if left.startswith(b"q") else _precedence
    return int(key(left) > key(right)) - int(key(left) < key(right))


def _as_integer(value: bytes) -> int:
    if _number(value).denominator != 1:
        raise ValueError("the quantity is not a whole number")
    return int(_number(value))


def _parses(encode: Callable[[str], bytes]) -> Callable[[str], bool]:
    def check(text: str) -> bool:
        try:
            return bool(encode(text))
        except ValueError:
            return False

    return check


def _functions(amount: cel.Type, version: cel.Type, *, erased: bool) -> list[cel.FunctionDecl]:
    ordered = [[amount, amount]] if erased else [[amount, amount], [version, version]]
    operands = [[amount, amount], [amount, _T.INT]]
    free: dict[str, tuple[cel.Type, list[list[cel.Type]], Callable[..., Any]]] = {
        "quantity": (amount, [[_T.STRING]], encode_quantity),
        "isQuantity": (_T.BOOL, [[_T.STRING]], _parses(encode_quantity)),
        "semver": (version, [[_T.STRING]], encode_semver),
        "isSemver": (_T.BOOL, [[_T.STRING]], _parses(encode_semver)),
        "sign": (_T.INT, [[amount]], lambda value: _compare(value, b"q0")),
    }
    members: dict[str, tuple[cel.Type, list[list[cel.Type]], Callable[..., Any]]] = {
        "compareTo": (_T.INT, ordered, _compare),
        "isGreaterThan": (_T.BOOL, ordered, lambda left, right: _compare(left, right) > 0),
        "isLessThan": (_T.BOOL, ordered, lambda left, right: _compare(left, right) < 0),
        "add": (amount, operands, lambda left, right: encode_quantity(_number(left) + _number(right))),
        "sub": (amount, operands, lambda left, right: encode_quantity(_number(left) - _number(right))),
        "isInteger": (_T.BOOL, [[amount]], lambda value: _number(value).denominator == 1),
        "asInteger": (_T.INT, [[amount]], _as_integer),
        "asApproximateFloat": (_T.DOUBLE, [[amount]], lambda value: float(_number(value))),
        "major": (_T.INT, [[version]], lambda value: _precedence(value)[0]),
        "minor": (_T.INT, [[version]], lambda value: _precedence(value)[1]),
        "patch": (_T.INT, [[version]], lambda value: _precedence(value)[2]),
    }
    return [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(f"{name}_{index}", result, parameters, name in members, _given_bytes(implementation))
                for index, parameters in enumerate(overloads)
            ],
        )
        for name, (result, overloads, implementation) in (free | members).items()
    ]


def _given_bytes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*(bytes(each) if isinstance(each, bytearray) else each for each in values))


@cache
def environment(*, erased: bool) -> cel.Env:
    amount, version = (_T.BYTES, _T.BYTES) if erased else (_T.AbstractType("Quantity"), _T.AbstractType("Semver"))
    variables = {
        "device.driver": _T.STRING,
        "device.attributes": _T.Map(_T.STRING, _T.Map(_T.STRING, _T.DYN)),
        "device.capacity": _T.Map(_T.STRING, _T.Map(_T.STRING, amount)),
    }
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables=variables, extensions=extensions, functions=_functions(amount, version, erased=erased))
