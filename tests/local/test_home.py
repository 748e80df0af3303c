"""What the local fleet saves is read back whole."""

import pytest

from earmark.clouds.simulated import Books, MachineTemplate, SimulatedGroup
from earmark.errors import BadInputError
from earmark.local.home import load_saved, save


def test_a_machine_in_no_reservation_survives(tmp_path):
    group = SimulatedGroup(template=MachineTemplate(), machines={"rented": None, "reserved": "cr-01"})
    save(tmp_path / "cloud.json", Books(clusters={"east": {"gpus": group}}))
    assert load_saved(Books, tmp_path / "cloud.json").clusters == {"east": {"gpus": group}}


@pytest.mark.parametrize("text", ["", '{"clusters": {', '{"formatVersion": 2}'])
def test_a_damaged_or_later_file_is_not_mistaken_for_an_empty_cloud(tmp_path, text):
    (tmp_path / "cloud.json").write_text(text)
    with pytest.raises(BadInputError, match=r"cloud\.json"):
        load_saved(Books, tmp_path / "cloud.json")
