"""Recognises a kind that was mistyped. Skipping such an object as one of another kind would lose it."""

import difflib
import unicodedata
from collections.abc import Iterable


def meant_kind(kind: str, known: Iterable[str], likeness: float = 0.85) -> str | None:
    """Return the known kind that this one is or resembles, apart from case, width and punctuation."""
    by_letters = {name.lower(): name for name in known}
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind[:100]))).lower()
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=likeness)
    return by_letters[close[0]] if close else None
