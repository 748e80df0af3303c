"""Selectors mean what they mean to the scheduler."""

import pytest

from earmark.api.inference_class import Device
from earmark.api.kinds import parse
from earmark.matching.devices import SelectorError, selects
from tests import builders as b

ATTRIBUTES = {"model": {"string": "L4"}, "driverVersion": {"version": "8.9.0"}, "other.io/links": {"int": 4}}
GPU = parse(Device, b.device(memory="23034Mi", attributes=ATTRIBUTES))
OWN, MEMORY = 'device.attributes["gpu.nvidia.com"]', 'device.capacity["gpu.nvidia.com"].memory'


@pytest.mark.parametrize(
    ("cel", "expected"),
    [
        ('device.driver == "gpu.nvidia.com"', True),
        (f'{MEMORY}.compareTo(quantity("24G")) >= 0', True),
        (f'{MEMORY}.compareTo(quantity("24Gi")) >= 0', False),
        (f'{MEMORY}.isGreaterThan(quantity("22.4Gi"))', True),
        (f'{MEMORY} == quantity("23586816Ki")', True),
        (f'{OWN}.driverVersion.isLessThan(semver("8.10.0"))', True),
        (f'{OWN}.model.lowerAscii() in ["l4", "l40s"]', True),
        ('device.attributes["other.io"].links > 3', True),
        ('has(device.attributes["absent.io"].links)', False),
        (f'cel.bind(a, {OWN}, a.model.startsWith("H"))', False),
    ],
)
def test_selects(cel, expected):
    assert selects(cel, GPU) is expected


@pytest.mark.parametrize("cel", [f"{OWN}.absent == 1", f"{MEMORY} > 1", f'{MEMORY} == quantity("lots")', "1", ""])
def test_a_mistake_is_an_error_and_not_a_miss(cel):
    with pytest.raises(SelectorError):
        selects(cel, GPU)
