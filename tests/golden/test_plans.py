"""The planner's decisions change only on purpose. `make golden` records them again; explain the diff in the commit."""

import os
from pathlib import Path

import pytest

from tests.golden.scenarios import SCENARIOS, transcript


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_plans_are_as_recorded(name):
    path, text = Path(__file__).with_name("plans") / f"{name}.txt", transcript(*SCENARIOS[name])
    if os.environ.get("EARMARK_RECORD"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
