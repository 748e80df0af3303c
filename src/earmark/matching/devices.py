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
    first = str(error).partition("\n")[0]
    first = re.sub(r"^([A-Z_]+: )+|\s*\[[A-Z_]+\]$| \(in container ''\)", "", first)
    return re.sub(r"^<input>:(\d+):(\d+): ", r"line \1, column \2: ", first)[:300]


@lru_cache(maxsize=4096)
def _compile(expression: str) -> cel.Expression | str:
    try:
        result = environment(erased=False).compile(expression).return_type()
        if result not in (cel.Type.BOOL, cel.Type.DYN):
            return f"gives {result.name().lower()}, not true or false"
        if cel_cost.estimate(expression) > cel_cost.LIMIT:
            return "may cost too much to evaluate; use fewer nested loops, bindings and string replacements"
        return environment(erased=True).compile(expression)
    except (RuntimeError, TypeError) as error:
        return _brief(error)


def check(expression: str) -> None:
    """Raises SelectorError for a selector that no device could make valid."""
    if isinstance(compiled := _compile(expression), str):
        raise SelectorError(compiled)


def _attribute(attribute: Attribute) -> object:
    if attribute.version is not None:
        try:
            return encode_semver(attribute.version)
        except ValueError:
            return attribute.version
    return next(each for each in (attribute.string, attribute.boolean, attribute.integer) if each is not None)


def _by_domain(device: Device, values: Json, expression: str) -> dict[str, Json]:
    # To the scheduler, a domain that the device lacks is an empty map. Only those that the text names can matter.
    domains: dict[str, Json] = {name: {} for name in re.findall(r"""\[\s*['"]([^'"]*)['"]\s*\]""", expression)}
    for name, value in values.items():
        domain, _, key = name.rpartition("/")
        domains.setdefault(domain or device.driver, {})[key] = value
    return domains


def selects(expression: str, device: Device) -> bool:
    if isinstance(compiled := _compile(expression), str):
        raise SelectorError(compiled)
    attributes = {name: _attribute(each) for name, each in device.attributes.items()}
    capacity = {name: encode_quantity(each.value) for name, each in device.capacity.items()}
    data = {
        "device.driver": device.driver,
        "device.attributes": _by_domain(device, attributes, expression),
        "device.capacity": _by_domain(device, capacity, expression),
    }
    try:
        result = compiled.eval(data=data)
    except RuntimeError as error:
        raise SelectorError(_brief(error)) from None
    if result.type() == cel.Type.ERROR:
        raise SelectorError(_brief(result.value()))
    if result.type() != cel.Type.BOOL:
        raise SelectorError(f"gives {result.type().name().lower()}, not true or false")
    return bool(result.value())
