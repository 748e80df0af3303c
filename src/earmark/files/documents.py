"""YAML and JSON as people save them, read with bounded work.

YAML is built straight from the parser's events. That refuses duplicate keys, measures what aliases expand to before
anything walks the result, and keeps one bad document from hiding the ones after it.
"""

import contextlib
import functools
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
MAX_YAML_BYTES = 256 * 2**20
"""The limit on YAML where a caller allows more than MAX_BYTES. YAML is read about ten times as slowly as JSON."""
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_STDIN = "<stdin>"
_CHUNK_BYTES = 2**20
_MAX_REMEMBERED_SCALARS = 100_000
_YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (*_YAML_SUFFIXES, ".json")
_SPLIT_IT = "save it in several smaller files, such as one for each namespace or region"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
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
    """One YAML or JSON document: its content, or else the problem that kept it from being read."""

    where: str
    """The file and, for YAML, the line."""
    content: Any = None
    problem: str | None = None
    null_fields: frozenset[str] = frozenset()
    """The names of the fields, at any depth, that were dropped from the content because they were null."""


class _RefusedError(Exception):
    """The rest of the file cannot be read."""


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector while the block runs, and then leave it as it was.

    Little that is read becomes garbage, and looking for it takes a third of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def files_in(path: Path) -> list[Path]:
    """Return the YAML and JSON files under a folder, without hidden ones. Any other path is returned as it is."""
    if not path.is_dir():
        return [path]
    visible = (entry for entry in path.rglob("*") if not _is_hidden(entry.relative_to(path)))
    return sorted(entry for entry in visible if entry.suffix.lower() in _SUFFIXES and entry.is_file())


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def documents_in(paths: Iterable[Path], limit: int = MAX_BYTES) -> Iterator[Document]:
    """Yield the documents at each path, which is a file, a folder, or - for standard input."""
    for path in paths:
        if str(path) == "-":
            yield from read_stream(_STDIN, sys.stdin.buffer, limit)
        else:
            yield from _documents_at(path, limit)


def _documents_at(path: Path, limit: int) -> Iterator[Document]:
    try:
        files = files_in(path)
    except OSError as error:
        yield Document(str(path), problem=error.strerror)
        return
    if not files:
        yield Document(str(path), problem="holds no .yaml, .yml or .json file")
    for file in files:
        yield from read_file(file, limit)


def _too_large(name: str, limit: int) -> list[Document]:
    return [Document(name, problem=f"larger than the limit of {limit // 2**20} MiB; {_SPLIT_IT}")]


def read_file(path: Path, limit: int = MAX_BYTES) -> list[Document]:
    """Return the file's documents. A file that cannot be read gives one document with a problem."""
    try:
        if path.stat().st_size > limit:
            return _too_large(str(path), limit)
        with path.open("rb") as stream:
            return read_stream(str(path), stream, limit)
    except OSError as error:
        return [Document(str(path), problem=error.strerror)]
    except ValueError as error:  # No file can have this name.
        return [Document(repr(str(path)), problem=str(error))]


def read_single(path: Path) -> Any:
    """Return the content of a file that holds one document. Raise BadInputError for any other file."""
    documents = read_file(path)
    for document in documents:
        if document.problem:
            raise BadInputError(f"{document.where}: {document.problem}")
    if len(documents) != 1:
        raise BadInputError(f"{path}: expected one document, found {len(documents)}")
    return documents[0].content


def read_stream(name: str, stream: IO[bytes], limit: int = MAX_BYTES) -> list[Document]:
    """Return the documents in a stream of YAML or JSON. YAML may have MAX_YAML_BYTES at most, whatever the limit."""
    try:
        data = read_beyond(stream, limit)
        if (size := len(data)) > limit:
            return _too_large(name, limit)
        text = data.decode(json.detect_encoding(bytes(data[:4])))
        del data
        documents = _parse(name, text, size)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        return [Document(f"{name}:{line}", problem=f"not {error.encoding.upper()} text; save the file as UTF-8")]
    except MemoryError:
        return [Document(name, problem="does not fit in memory; allow this process ten times the file's size")]
    if not documents and (name == _STDIN or name.lower().endswith(".json")):
        return [Document(name, problem="is empty; did the command that wrote it fail?")]
    return documents


def read_beyond(stream: IO[bytes], limit: int) -> bytearray:
    """Read to the end, or to just past the limit. One `read(limit)` would allocate the limit for any stream."""
    data = bytearray()
    while len(data) <= limit and (chunk := stream.read(_CHUNK_BYTES)):
        data += chunk
    return data


def _parse(name: str, text: str, size: int) -> list[Document]:
    if re.match(r"\s*[{\[]", text):
        try:
            return list(_json_documents(name, text))
        except _RefusedError as error:
            return [Document(name, problem=str(error))]
        except RecursionError:
            return [Document(name, problem=f"nested more than {MAX_DEPTH} deep")]
        except ValueError as error:
            if size > MAX_BYTES:  # A smaller text may be YAML, whose flow style also starts with a bracket.
                return [Document(name, problem=f"not JSON: {error}")]
    if size > MAX_YAML_BYTES:
        problem = f"larger than the limit of {MAX_YAML_BYTES // 2**20} MiB for YAML; save it as JSON, or {_SPLIT_IT}"
        return [Document(name, problem=problem)]
    documents = list(_YamlReader(name, text).documents())
    if name == _STDIN or name.lower().endswith(_YAML_SUFFIXES):
        return documents
    hint = "a table, plain text or a value that Python printed must be saved as JSON instead"
    return [
        Document(found.where, problem=f"{found.problem}; {hint}") if found.problem else found for found in documents
    ]


def _json_documents(name: str, text: str) -> Iterator[Document]:
    """Yield each JSON value of a text that may hold several, one after another."""
    null_fields: set[str] = set()
    decoder = json.JSONDecoder(object_pairs_hook=functools.partial(_json_object, null_fields))
    space = re.compile(r"\s*")
    position = 0
    while (match := space.match(text, position)) and match.end() < len(text):
        content, position = decoder.raw_decode(text, match.end())
        yield Document(name, content, null_fields=frozenset(null_fields))
        null_fields.clear()


def _json_object(null_fields: set[str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise _RefusedError(f"duplicate key {key[:80]!r}")
            seen.add(key)
    return _without_nulls(mapping, null_fields)


def _without_nulls(mapping: dict[str, Any], null_fields: set[str]) -> dict[str, Any]:
    """Drop the fields whose value is null, as the API server does, and add their names to `null_fields`."""
    if None in mapping.values():
        for key in [key for key, value in mapping.items() if value is None]:
            del mapping[key]
            null_fields.add(key)
    return mapping


def _plain_scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        digits = text.replace("_", "")
        if "x" in digits:
            return int(digits, 16)
        is_octal = digits.lstrip("+-").startswith("0")
        return int(digits, 8 if is_octal else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


class _YamlReader:
    """Builds the documents of one YAML text from the parser's events."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        # Files joined with `cat` can have a byte-order mark at the start of any line.
        self._events: Iterator[Any] = yaml.parse(text.replace("\n\ufeff", "\n"), _LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}
        """The value and the size of each anchor in the current document."""
        self._size = 0
        """How many values have been read, with aliases expanded. A long string counts as several."""
        self._aliased_size = 0
        self._plain_scalars: dict[str, object] = {}
        """A dump repeats the same few keys and values, so each is converted and stored once."""
        self._null_fields: set[str] = set()
        self._line = 0
        self._flaw: Document | None = None
        """The first problem in the current document, of a kind that leaves the later ones readable."""

    def documents(self) -> Iterator[Document]:
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    self._anchors, self._flaw, self._null_fields = {}, None, set()
                    first = next(self._events)
                    content = self._value(first, 0)
                    if content is not None:
                        where = f"{self._name}:{first.start_mark.line + 1}"
                        yield self._flaw or Document(where, content, null_fields=frozenset(self._null_fields))
        except _RefusedError as error:
            yield Document(f"{self._name}:{self._line}", problem=f"{error}; the rest of the file was not read")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else self._line
            problem = " ".join(filter(None, (error.problem, error.context)))
            is_tab = "cannot start any token" in problem and self._has_tab(line)
            hint = " (indent with spaces, not tabs)" if is_tab else ""
            yield Document(f"{self._name}:{line}", problem=f"{problem}{hint}; the rest of the file was not read")
        except yaml.YAMLError as error:
            yield Document(self._name, problem=f"not YAML or JSON: {str(error).splitlines()[0]}")

    def _has_tab(self, line: int) -> bool:
        return any("\t" in text for text in self._text.splitlines()[line - 1 : line])

    def _note_flaw(self, problem: str) -> None:
        self._flaw = self._flaw or Document(f"{self._name}:{self._line}", problem=problem)

    def _value(self, event: Any, depth: int) -> Any:
        """Read the value that starts with this event, to its end."""
        self._line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _RefusedError(f"nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "")
        size_before = self._size
        self._size += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            self._size += len(value) // 64
            if not (event.style or (event.tag and event.tag.endswith(":str"))):
                value = self._plain_scalars[value] if value in self._plain_scalars else self._remember(value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _remember(self, text: str) -> object:
        if len(self._plain_scalars) >= _MAX_REMEMBERED_SCALARS:
            self._plain_scalars.clear()
        value = self._plain_scalars[text] = _plain_scalar(text)
        return value

    def _alias(self, anchor: str) -> Any:
        if anchor not in self._anchors:
            self._note_flaw(f"*{anchor[:80]} refers to no earlier anchor")
            return {}
        value, size = self._anchors[anchor]
        self._size += size
        self._aliased_size += size
        if self._aliased_size > MAX_ALIASED_VALUES:
            raise _RefusedError(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _key_text(self, event: Any) -> str:
        """Return a key that reads as a number or a boolean as it was written. Any other is a flaw."""
        if isinstance(event, yaml.ScalarEvent):
            return str(event.value)
        self._note_flaw("a key must be text; is this a template that was not rendered?")
        return ""

    def _mapping(self, depth: int) -> dict[str, Any]:
        """Read a mapping to its end. Its own keys win over those that `<<` merges in."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._value(event, depth + 1)
            if not isinstance(key, str):
                key = self._key_text(event)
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
        return _without_nulls(merged | own if merged else own, self._null_fields)
