"""The quantity and semver functions that Kubernetes adds to CEL.

The runtime has no opaque types, so an expression is checked against one environment, where these are distinct types
as on the API server, and run in another, where they are bytes in a canonical form.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from earmark.api import quantity

_SEMVER = re.compile(r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")
_T = cel.Type


class _Function(NamedTuple):
    result: cel.Type
    overloads: list[list[cel.Type]]
    """The parameter types of each overload."""
    implementation: Callable[..., Any]


def encode_quantity(value: str | Fraction) -> bytes:
    """Return the bytes that stand for a quantity. Equal amounts give equal bytes, whatever their unit."""
    return f"q{quantity.parse(value) if isinstance(value, str) else value}".encode()


def encode_semver(text: str) -> bytes:
    """Return the bytes that stand for a version, without its build metadata. Raise ValueError if it is none."""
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
    """Return a key that sorts versions as Semantic Versioning does. It starts with major, minor and patch."""
    match = _SEMVER.fullmatch(value[1:].decode()) if value.startswith(b"v") else None
    if not match:
        raise ValueError("not a version")
    major, minor, patch, prerelease = match.groups()
    parts = prerelease.split(".") if prerelease else []
    # Numbers sort before words, and a release sorts after its prereleases.
    identifiers = [(0, int(part)) if part.isdigit() else (1, part) for part in parts]
    return int(major), int(minor), int(patch), not prerelease, identifiers


def _compare(left: bytes, right: bytes) -> int:
    """Return -1, 0 or 1 as the left quantity or version is less than, equal to or greater than the right."""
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
    """Declare the functions, given the types that stand for a quantity and for a version."""
    # Once both types are bytes, a second overload would repeat the first.
    ordered = [[amount, amount]] if erased else [[amount, amount], [version, version]]
    operands = [[amount, amount], [amount, _T.INT]]
    functions = {
        "quantity": _Function(amount, [[_T.STRING]], encode_quantity),
        "isQuantity": _Function(_T.BOOL, [[_T.STRING]], _parses(encode_quantity)),
        "semver": _Function(version, [[_T.STRING]], encode_semver),
        "isSemver": _Function(_T.BOOL, [[_T.STRING]], _parses(encode_semver)),
        "sign": _Function(_T.INT, [[amount]], lambda value: _compare(value, b"q0")),
    }
    methods = {
        "compareTo": _Function(_T.INT, ordered, _compare),
        "isGreaterThan": _Function(_T.BOOL, ordered, lambda left, right: _compare(left, right) > 0),
        "isLessThan": _Function(_T.BOOL, ordered, lambda left, right: _compare(left, right) < 0),
        "add": _Function(amount, operands, lambda left, right: encode_quantity(_number(left) + _number(right))),
        "sub": _Function(amount, operands, lambda left, right: encode_quantity(_number(left) - _number(right))),
        "isInteger": _Function(_T.BOOL, [[amount]], lambda value: _number(value).denominator == 1),
        "asInteger": _Function(_T.INT, [[amount]], _as_integer),
        "asApproximateFloat": _Function(_T.DOUBLE, [[amount]], lambda value: float(_number(value))),
        "major": _Function(_T.INT, [[version]], lambda value: _precedence(value)[0]),
        "minor": _Function(_T.INT, [[version]], lambda value: _precedence(value)[1]),
        "patch": _Function(_T.INT, [[version]], lambda value: _precedence(value)[2]),
    }
    return [_declare(name, function, is_method=name in methods) for name, function in (functions | methods).items()]


def _declare(name: str, function: _Function, *, is_method: bool) -> cel.FunctionDecl:
    implementation = _given_bytes(function.implementation)
    overloads = [
        cel.Overload(f"{name}_{index}", function.result, parameters, is_method, implementation)
        for index, parameters in enumerate(function.overloads)
    ]
    return cel.FunctionDecl(name, overloads)


def _given_bytes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function so that it gets bytes where the runtime passes a bytearray."""
    return lambda *values: function(*(bytes(value) if isinstance(value, bytearray) else value for value in values))


@cache
def environment(*, erased: bool) -> cel.Env:
    """Return the environment that checks selectors, or with `erased` the one that runs them."""
    amount, version = (_T.BYTES, _T.BYTES) if erased else (_T.AbstractType("Quantity"), _T.AbstractType("Semver"))
    variables = {
        "device.driver": _T.STRING,
        "device.attributes": _T.Map(_T.STRING, _T.Map(_T.STRING, _T.DYN)),
        "device.capacity": _T.Map(_T.STRING, _T.Map(_T.STRING, amount)),
    }
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables=variables, extensions=extensions, functions=_functions(amount, version, erased=erased))
