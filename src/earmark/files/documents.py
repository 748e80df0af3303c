"""YAML and JSON as people save them, read with bounded work.

YAML is built straight from the parser's events. That refuses duplicate keys, measures what aliases expand to before
anything walks the result, and keeps one bad document from hiding the ones after it.
"""

import codecs
import contextlib
import gc
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from earmark.errors import BadInputError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_SUFFIXES = (".yaml", ".yml", ".json")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Plain scalars mean what they mean to kubectl. Dates stay text.
_WORDS: dict[str, object] = {
    spelling: value
    for value, words in ((None, ["", "~", "null"]), (True, ["true", "yes", "on"]), (False, ["false", "no", "off"]))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,40}|0[0-7]{1,40}|0x[0-9a-fA-F]{1,40})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Document:
    where: str
    """The file and, for YAML, the line."""
    content: Any = None
    problem: str | None = None


class _RefusedError(Exception):
    """The rest of the file cannot be read."""


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Little that is read becomes garbage, and looking for it takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (each for each in path.rglob("*") if not any(p.startswith(".") for p in each.relative_to(path).parts))
    return sorted(each for each in visible if each.suffix.lower() in _SUFFIXES and each.is_file())


def documents_in(paths: Iterable[Path], limit: int = MAX_BYTES) -> Iterator[Document]:
    """Each path is a file, a folder, or - for standard input."""
    for path in paths:
        if str(path) == "-":
            yield from read_stream("<stdin>", sys.stdin.buffer, limit)
        elif files := files_in(path):
            yield from (document for each in files for document in read_file(each, limit))
        else:
            yield Document(str(path), problem="holds no .yaml, .yml or .json file")


def _too_large(name: str, limit: int) -> list[Document]:
    return [Document(name, problem=f"larger than the limit of {limit // 2**20} MiB")]


def read_file(path: Path, limit: int = MAX_BYTES) -> list[Document]:
    try:
        if path.stat().st_size > limit:
            return _too_large(str(path), limit)
        with path.open("rb") as stream:
            return read_stream(str(path), stream, limit)
    except OSError as error:
        return [Document(str(path), problem=error.strerror)]


def read_single(path: Path) -> Any:
    """The content of a file that holds one document."""
    documents = read_file(path)
    for document in documents:
        if document.problem:
            raise BadInputError(f"{document.where}: {document.problem}")
    if len(documents) != 1:
        raise BadInputError(f"{path}: expected one document, found {len(documents)}")
    return documents[0].content


def read_stream(name: str, stream: IO[bytes], limit: int = MAX_BYTES) -> list[Document]:
    """A higher limit than the default is for JSON only."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        return _too_large(name, limit)
    try:
        text = data.decode(next((encoding for bom, encoding in _BOMS if data.startswith(bom)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        return [Document(f"{name}:{line}", problem="not UTF-8 text; save the file as UTF-8")]
    if name.lower().endswith(".json") and not text.strip():
        return [Document(name, problem="is empty; did the command that wrote it fail?")]
    if text.lstrip().startswith(("{", "[")):
        try:
            return [Document(name, content) for content in _json_values(text)]
        except _RefusedError as error:
            return [Document(name, problem=str(error))]
        except RecursionError:
            return [Document(name, problem=f"nested more than {MAX_DEPTH} deep")]
        except ValueError as error:
            if len(data) > MAX_BYTES:  # Otherwise YAML's flow style also starts with a bracket.
                return [Document(name, problem=f"not JSON: {error}")]
    return _too_large(name, MAX_BYTES) if len(data) > MAX_BYTES else list(_YamlReader(name, text).documents())


def _json_values(text: str) -> Iterator[Any]:
    decoder, space = json.JSONDecoder(object_pairs_hook=_json_object), re.compile(r"\s*")
    position = 0
    while (match := space.match(text, position)) and match.end() < len(text):
        value, position = decoder.raw_decode(text, match.end())
        yield value


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise _RefusedError(f"duplicate key {key[:80]!r}")
            seen.add(key)
    return _without_nulls(mapping)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """The API server drops a field whose value is null."""
    return {key: value for key, value in mapping.items() if value is not None} if None in mapping.values() else mapping


def _plain_scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        digits = text.replace("_", "")
        return int(digits, 16 if "x" in digits else 8 if digits.lstrip("+-").startswith("0") else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


class _YamlReader:
    def __init__(self, name: str, text: str) -> None:
        self._name = name
        # Files joined with `cat` can have a byte-order mark at the start of any line.
        self._events: Iterator[Any] = yaml.parse(text.replace("\n\ufeff", "\n"), _LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = self._aliased = self._line = 0
        self._flaw: Document | None = None

    def documents(self) -> Iterator[Document]:
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    self._anchors, self._flaw = {}, None
                    first = next(self._events)
                    content = self._value(first, 0)
                    if content is not None:
                        yield self._flaw or Document(f"{self._name}:{first.start_mark.line + 1}", content)
        except _RefusedError as error:
            yield Document(f"{self._name}:{self._line}", problem=f"{error}; the rest of the file was not read")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else self._line
            problem = " ".join(filter(None, (error.problem, error.context)))
            hint = " (indent with spaces, not tabs)" if "cannot start any token" in problem else ""
            yield Document(f"{self._name}:{line}", problem=f"{problem}{hint}; the rest of the file was not read")
        except yaml.YAMLError as error:
            yield Document(self._name, problem=f"not YAML or JSON: {str(error).splitlines()[0]}")

    def _note_flaw(self, problem: str) -> None:
        self._flaw = self._flaw or Document(f"{self._name}:{self._line}", problem=problem)

    def _value(self, event: Any, depth: int) -> Any:
        self._line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _RefusedError(f"nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "")
        before = self._values
        self._values += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            self._values += len(event.value) // 64
            value = event.value if event.style or (event.tag or "").endswith(":str") else _plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, anchor: str) -> Any:
        if anchor not in self._anchors:
            self._note_flaw(f"*{anchor[:80]} refers to no earlier anchor")
            return {}
        value, size = self._anchors[anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _RefusedError(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._value(event, depth + 1)
            if isinstance(event, yaml.ScalarEvent):
                key = event.value
            elif not isinstance(key, str):
                self._note_flaw("a key must be text; is this a template that was not rendered?")
                key = ""
            if key in own:
                self._note_flaw(f"duplicate key {key[:80]!r}")
            value = self._value(next(self._events), depth + 1)
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if isinstance(source, dict):
                    merged = source | merged
                else:
                    self._note_flaw("<< can merge only mappings")
        return _without_nulls(merged | own)
