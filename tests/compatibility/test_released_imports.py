"""Every module of a release, with its public names, can still be imported. released_names.txt lists them."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from earmark._moved import MOVED

_LINES = Path(__file__).with_name("released_names.txt").read_text(encoding="utf-8").splitlines()
RELEASED = {module: names for module, *names in map(str.split, _LINES)}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_has_its_names(module):
    imported = import_module(module)
    assert [name for name in RELEASED[module] if not hasattr(imported, name)] == []


def test_the_table_lists_only_what_was_released():
    released = {*RELEASED, *(f"{module}:{name}" for module, names in RELEASED.items() for name in names)}
    assert {f"earmark.{old}" for old in MOVED} - released == set()


def test_each_form_of_import_works_in_a_new_interpreter():
    program = """
import earmark.waste.usage
from earmark import serving
from earmark.planner.pods import needs
from earmark.planner.fleet import Fleet
from earmark.planner.demand import demand_of, shapes
from earmark.planner import snapshot
assert Fleet is snapshot.Snapshot and earmark.waste.usage.KEY and serving.listening and needs.needs_for
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        from earmark.planner.fleet import Absent  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import_module("earmark.planner.absent")
