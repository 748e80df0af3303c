"""`earmark import`: Earmark's manifests for Karpenter's objects."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import yaml

from earmark.cli.output import complain, print_json
from earmark.errors import BadInputError
from earmark.files.documents import documents_in
from earmark.files.karpenter import Import, import_documents
from earmark.files.unread import unread_warnings
from earmark.karpenter.fields import Outcome
from earmark.karpenter.identity import CLUSTER_NAME, REGION
from earmark.planner.refusals import first_few

_LABELS = {
    Outcome.GUESSED: "guessed",
    Outcome.NOT_CARRIED: "not carried",
    Outcome.APPROXIMATE: "approximate",
    Outcome.CAUTION: "caution",
}
_WIDTH = 120
_MAX_OBJECTS = 32


class _Dumper(yaml.SafeDumper):
    """Writes each value out in full, and scripts as blocks of lines."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Quotes keep kubectl from reading y, n, 1e3 or 08 as another type, which PyYAML would not.
        is_ambiguous = re.fullmatch(r"[yYnN]|[-+.]?[0-9][-+_.0-9a-fA-FxXoO]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else is_ambiguous and "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def run(paths: list[Path], cluster: str | None, region: str | None, output: str) -> int:
    """Import the files, print the manifests and the notes, and return the exit status."""
    if cluster is not None and not re.fullmatch(CLUSTER_NAME, cluster):
        raise BadInputError(f"--cluster: {cluster!r} is not the name of an EKS cluster; give the name and not the ARN")
    if region is not None and not re.fullmatch(REGION, region):
        raise BadInputError(f"--region: {region!r} is not an AWS region such as us-east-1")
    result = import_documents(documents_in(paths), cluster, region)
    remarks = list(_remarks(result))
    if output == "json":
        print_json(result.report())
    elif result.manifests:
        for label, text in remarks:
            print(_comment(f"{label}: {text}"))
        print(yaml.dump_all(result.manifests, Dumper=_Dumper, sort_keys=False, default_flow_style=None), end="")
    for label, text in remarks:
        complain(text, label)
    for error in result.errors:
        complain(error)
    return 2 if result.errors else 0


def _remarks(result: Import) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each note, once for all the objects that have it, and for what was skipped."""
    for outcome, label in _LABELS.items():
        objects: dict[tuple[str, str, str], list[str]] = {}
        for note in result.notes:
            if note.outcome is outcome:
                objects.setdefault((note.path, note.why, note.cure), []).append(note.object)
        for (path, why, cure), titles in objects.items():
            yield label, f"{first_few(titles, _MAX_OBJECTS)}: {path}: {why}. {cure}."
    for warning in unread_warnings(result.unread):
        yield "warning", warning


def _comment(text: str) -> str:
    """Return text as a comment in printable ASCII, since YAML has more line breaks than a terminal does."""
    printable = re.sub("[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), text)
    return textwrap.fill(
        printable, _WIDTH, initial_indent="# ", subsequent_indent="#   ", break_long_words=False, break_on_hyphens=False
    )
