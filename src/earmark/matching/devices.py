"""DRA device selectors, judged against the devices that an InferenceClass declares."""

import re
from functools import lru_cache

from cel_expr_python import cel

from earmark.api.base import Json
from earmark.api.inference_class import Attribute, Device
from earmark.matching import cel_cost
from earmark.matching.cel_library import encode_quantity, encode_semver, environment


class SelectorError(Exception):
    """A selector is wrong, or cannot be evaluated for a device."""


def _brief(error: object) -> str:
    """Return the first line of the runtime's message, without its status codes."""
    first = str(error).partition("\n")[0]
    first = re.sub(r"^([A-Z_]+: )+|\s*\[[A-Z_]+\]$| \(in container ''\)", "", first)
    return re.sub(r"^<input>:(\d+):(\d+): ", r"line \1, column \2: ", first)[:300]


@lru_cache(maxsize=4096)
def _compile(expression: str) -> cel.Expression | str:
    """Return the selector's program, or else a message that says what is wrong with it."""
    try:
        result = environment(erased=False).compile(expression).return_type()
        if result not in (cel.Type.BOOL, cel.Type.DYN):
            return f"gives {result.name().lower()}, not true or false"
        if cel_cost.estimate(expression) > cel_cost.LIMIT:
            return "may cost too much to evaluate; use fewer nested loops, bindings and string replacements"
        return environment(erased=True).compile(expression)
    except (RuntimeError, TypeError) as error:
        return _brief(error)


def _program(expression: str) -> cel.Expression:
    # The cache holds a message and not an exception, which threads would share and whose traceback would grow.
    if isinstance(compiled := _compile(expression), str):
        raise SelectorError(compiled)
    return compiled


def check(expression: str) -> None:
    """Raise SelectorError for a selector that no device could make valid."""
    _program(expression)


def _attribute(attribute: Attribute) -> object:
    if attribute.version is not None:
        try:
            return encode_semver(attribute.version)
        except ValueError:
            return attribute.version
    return next(value for value in (attribute.string, attribute.boolean, attribute.integer) if value is not None)


def _by_domain(device: Device, values: Json, expression: str) -> dict[str, Json]:
    """Group a device's attributes or capacities by domain. A name without one is in the driver's."""
    # To the scheduler, a domain that the device lacks is an empty map. Only those that the text names can matter.
    domains: dict[str, Json] = {name: {} for name in re.findall(r"""\[\s*['"]([^'"]*)['"]\s*\]""", expression)}
    for name, value in values.items():
        domain, _, key = name.rpartition("/")
        domains.setdefault(domain or device.driver, {})[key] = value
    return domains


def selects(expression: str, device: Device) -> bool:
    """Return whether the selector matches the device. Raise SelectorError if it gives neither true nor false."""
    program = _program(expression)
    attributes = {name: _attribute(attribute) for name, attribute in device.attributes.items()}
    capacity = {name: encode_quantity(amount.value) for name, amount in device.capacity.items()}
    data = {
        "device.driver": device.driver,
        "device.attributes": _by_domain(device, attributes, expression),
        "device.capacity": _by_domain(device, capacity, expression),
    }
    try:
        result = program.eval(data=data)
    except RuntimeError as error:
        raise SelectorError(_brief(error)) from None
    if result.type() == cel.Type.ERROR:
        raise SelectorError(_brief(result.value()))
    if result.type() != cel.Type.BOOL:
        raise SelectorError(f"gives {result.type().name().lower()}, not true or false")
    return bool(result.value())
