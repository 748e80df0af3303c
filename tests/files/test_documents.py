"""Files as people save them are read right, and hostile ones are refused with bounded work."""

import io

import pytest

from earmark.files.documents import MAX_BYTES, read_stream
from earmark.files.manifests import Manifests
from tests import builders as b


def read(data):
    return read_stream("f", io.BytesIO(data if isinstance(data, bytes) else data.encode()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a: é\r\nb: [1]\r\n", "---\n# note\n---\n{a: é, b: [1]}\n...\n", '{"a":"é","b":[1]}'])
def test_encodings_line_ends_and_empty_documents(encoding, text):
    assert [each.content for each in read(text.encode(encoding))] == [{"a": "é", "b": [1]}]


def test_scalars_mean_what_they_mean_to_kubectl():
    (document,) = read("{on: yes, octal: 010, date: 2027-01-15, time: 12:30, quoted: '1', gone: null, big: 1e3}")
    expected = {"on": True, "octal": 8, "date": "2027-01-15", "time": "12:30", "quoted": "1", "big": 1000.0}
    assert document.content == expected


def test_anchors_and_merges():
    assert read("a: &x {p: 1, q: 1}\nb: {<<: *x, q: 2}")[0].content["b"] == {"p": 1, "q": 2}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        pytest.param("a: 1\na: 2", "duplicate key 'a'", id="duplicate in YAML"),
        pytest.param('{"a": 1, "a": 2}', "duplicate key 'a'", id="duplicate in JSON"),
        pytest.param(BOMB, "aliases expand", id="alias bomb"),
        pytest.param("a: &a [*a]", "no earlier anchor", id="cycle"),
        pytest.param("[" * 100_000, "nested", id="deep JSON"),
        pytest.param("a: " + "[" * 1000 + "]" * 1000, "nest", id="deep YAML"),
        pytest.param("a:\n\tb: 1", "not tabs", id="tabs"),
        pytest.param("a: {{ value }}", "template", id="unrendered"),
        pytest.param("a: é".encode("latin-1"), "UTF-8", id="latin-1"),
    ],
)
def test_refused(data, words):
    assert words in read(data)[0].problem


def test_an_oversized_file():
    assert "64 MiB" in read(b" " * (MAX_BYTES + 1))[0].problem


def test_a_flawed_document_does_not_hide_the_next():
    assert [each.content for each in read("a: 1\na: 2\n---\nb: 1")] == [None, {"b": 1}]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "ModelDeploymnet"}, "did you mean ModelDeployment?"),
        ({"apiVersion": "modelplane.ai/v1"}, "must be modelplane.ai/v1alpha1"),
        ({"kind": 1}, "not a Kubernetes object"),
    ],
)
def test_a_misspelt_object_is_not_skipped_as_unrelated(change, words):
    manifests = Manifests()
    manifests.add("f", b.deployment() | change)
    assert words in manifests.errors[0]
