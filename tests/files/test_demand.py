"""Recorded demand, as people save it."""

from datetime import timedelta

import pytest

from earmark.errors import BadInputError
from earmark.files import demand
from tests.builders import NOW

HEADER = "time,deployment,concurrency\n"
CLEAN = f"{HEADER}2027-01-15T12:00:00Z,team/chat,1.5\n2027-01-15T13:00:00Z,team/chat,20\n"
LOADS = {"team/chat": [(NOW, 1.5), (NOW + timedelta(hours=1), 20)]}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content):
        (path := tmp_path / "load.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return demand.read_loads(demand.rows_in(path.relative_to(tmp_path)), {"team/chat", "team/embed"})

    monkeypatch.chdir(tmp_path)
    return read


SAVED = {
    "clean": CLEAN,
    "a byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,500"),
    "spaces and quotes": CLEAN.replace(",", " , ").replace("team/chat", '"team/chat"'),
    "a title, a comment and blank lines": "Load, by model\n\n" + CLEAN.replace("\n", "\n,,\n# note\n\n"),
    "two exports joined": CLEAN + "\ufeff" + CLEAN,
    "other columns, order and case": (
        'Note,Concurrency,Deployment,TIME\n"café,\nlater",2e1,Team/Chat,2027-01-15T13:00Z\n,1.5,team/chat,1800014400,\n'
    ).encode("cp1252"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_gives_the_same_loads_however_it_is_saved(read, how):
    assert read(SAVED[how]) == LOADS


@pytest.mark.parametrize(
    "noon",
    [
        "2027-01-15T14:00:00+02:00",
        "2027-01-15t12:00:00.000000000z",
        "2027-01-15 12:00:00",
        "2027-01-15 12:00:00 +0000 UTC",
        "2027/1/15 7:00-05:00",
        "1800014400",
        "1800014400.000",
        "1800014400000",
    ],
)
def test_forms_of_time(read, noon):
    assert read(CLEAN.replace("2027-01-15T12:00:00Z", noon)) == LOADS


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1800020000,team/caht,1", "deployment: 'team/caht' is not a ModelDeployment .* did you mean team/chat"),
        ("1800020000,embed,1", "deployment: 'embed' is not NAMESPACE/NAME; did you mean team/embed"),
        ("1800020000,x/y,1", "deployment: .* they have team/chat, team/embed"),
        *(
            (f"1800020000,team/chat,{bad}", f"concurrency: '{bad}' is not a")
            for bad in ("NaN", "inf", "-1", "1e12", "a")
        ),
        ('1800020000,team/chat,"1,234"', "concurrency: '1,234' could be 1234 or 1.234"),
        ("1800020000,team/chat,1,5", "column 4: the row has more cells"),
        ("1800020000,team/chat", "concurrency: is empty"),
        ("#N/A,team/chat,1", "time: '#N/A' is not a time"),
        (",team/chat,1", "time: is empty"),
        *(
            (f"{bad},team/chat,1", f"time: '{bad}' is not a time")
            for bad in ("01/02/2027", "60", "0001-01-02", "1.8E9")
        ),
        ("1800014400,team/chat,2", "concurrency: team/chat has 2 at 2027-01-15T12:00:00Z, but load.csv:2 gives it 1.5"),
        ("2072-01-15T14:00:00Z,team/chat,1", "time: .* days from .* at load.csv:2, and the limit is 92 days"),
        ('1800020000,"team/chat,1\n1800030000,team/chat,1', "a quotation mark is not closed"),
    ],
)
def test_a_wrong_row_is_named_by_its_line_and_column(read, row, message):
    with pytest.raises(BadInputError, match=f"^load.csv:4: {message}"):
        read(f"{CLEAN}{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ": is empty"),
        (HEADER, ": has no rows"),
        (CLEAN.replace("concurrency", "value"), ":1: no column is named concurrency; .* 'time', 'deployment', 'value'"),
        (CLEAN.removeprefix(HEADER), ":1: no column is named time or deployment or concurrency"),
        ("1800020000,team/chat,1\n" + CLEAN, ":1: a row is above the header"),
        (CLEAN.replace("time", "time,Time"), ":1: there are two columns named time"),
        (HEADER[:-1] + ',note\n1800020000,team/chat,1,"open\n1800030000,team/chat,1,\n', ":2: a quotation mark"),
        (HEADER + "x" * 200_000, ":2: field larger"),
        (b"PK\x03\x04", ": is a workbook"),
        (HEADER + "x\n" * (demand.MAX_ROWS + 100), ": more than the limit of 1,000,000 rows"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_file_that_is_no_such_table_is_refused(read, content, message):
    with pytest.raises(BadInputError, match=f"^load.csv{message}"):
        read(content)
