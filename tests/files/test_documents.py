"""Files as people save them are read right, and hostile ones are refused with bounded work."""

import gc
import io
import tracemalloc

import pytest

from earmark.files import documents
from earmark.files.documents import MAX_BYTES, read_file, read_stream, without_collecting
from earmark.files.manifests import Manifests
from tests import builders as b


def read(data):
    return read_stream("f", io.BytesIO(data if isinstance(data, bytes) else data.encode()))


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"))],
)
@pytest.mark.parametrize("text", ["a: é\r\nb: [1]\r\n", "---\n# note\n---\n{a: é, b: [1]}\n...\n", '{"a":"é","b":[1]}'])
def test_encodings_line_ends_and_empty_documents(mark, encoding, text):
    assert [document.content for document in read((mark + text).encode(encoding))] == [{"a": "é", "b": [1]}]


@pytest.mark.parametrize(
    ("data", "where", "cause"),
    [
        pytest.param("a: 1\nb: é".encode("cp1252"), "f:2", "not UTF-8 text", id="Windows-1252"),
        pytest.param(b"\xef\xbb\xbfa: 1\n\xe9: 2", "f:2", "not UTF-8 text", id="a mark that lies"),
        pytest.param("\ufeffa: 1\nb: 2".encode("utf-16-le")[:-1], "f:2", "not UTF-16-LE text", id="cut short"),
        pytest.param(b"\x0e\xfe\xffa: 1", "f:1", "not UTF-8 text", id="a mark without a codec"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_place_and_cause(data, where, cause):
    (document,) = read(data)
    assert document.where == where
    assert cause in document.problem
    assert document.problem.endswith("save the file as UTF-8")


def test_a_collector_that_was_off_stays_off():
    with without_collecting():
        with without_collecting():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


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
    ],
)
def test_refused(data, words):
    assert words in read(data)[0].problem


def test_an_oversized_file():
    assert "64 MiB; save it in several smaller files" in read(b" " * (MAX_BYTES + 1))[0].problem


def test_a_higher_limit_applies_to_yaml_up_to_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(documents, "MAX_BYTES", 2**10)
    monkeypatch.setattr(documents, "MAX_YAML_BYTES", 2**20)
    within, beyond = (read_stream("f", io.BytesIO(b"a: 1" + b" " * size), 2**30)[0] for size in (2**19, 2**20))
    assert within.content == {"a": 1}
    assert "1 MiB for YAML; save it as JSON" in beyond.problem


def test_a_small_file_needs_little_memory_whatever_the_limit(tmp_path):
    (tmp_path / "small.json").write_text("[1]")
    tracemalloc.start()
    try:
        assert read_file(tmp_path / "small.json", 2**30)[0].content == [1]
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["<stdin>", "saved.json"])
@pytest.mark.parametrize("data", [b"", b"\r\n", b"null\n"])
def test_what_a_failed_command_leaves_is_a_problem(name, data):
    assert "is empty" in read_stream(name, io.BytesIO(data))[0].problem


@pytest.mark.parametrize("text", ['{"a": [{"b": null}]} {"c": 1}', "a: [{b: null}]\n---\nc: 1"])
def test_each_document_names_the_null_fields_that_it_lost(text):
    assert [(found.content, found.null_fields) for found in read(text)] == [({"a": [{}]}, {"b"}), ({"c": 1}, set())]


def test_a_flawed_document_does_not_hide_the_next():
    assert [document.content for document in read("a: 1\na: 2\n---\nb: 1")] == [None, {"b": 1}]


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


def test_tabs_are_not_blamed_for_a_markdown_fence():
    (document,) = read("```yaml\na: 1\n```\n")
    assert "cannot start any token" in document.problem
    assert "tabs" not in document.problem
