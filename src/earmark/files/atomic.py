"""Writing a file that another process may be reading."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace the file, so that readers see the old content or the new and never a part.

    Only the owner can read the file. With `durable`, the content is on the disk before it replaces the old.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    Path(file.name).replace(path)
