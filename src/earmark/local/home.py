"""Where the local fleet keeps its state and its downloads."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import platformdirs

from earmark.api.base import Model
from earmark.api.kinds import InvalidError, parse
from earmark.errors import BadInputError
from earmark.files.atomic import write_atomically
from earmark.files.documents import read_single

M = TypeVar("M", bound=Model)


def cache_folder() -> Path:
    return Path(os.environ.get("EARMARK_CACHE") or platformdirs.user_cache_path("earmark")).absolute()


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> Self:
        return cls(
            Path(os.environ.get("EARMARK_HOME") or platformdirs.user_data_path("earmark")).expanduser().absolute()
        )

    @property
    def fleet(self) -> Path:
        """All that `down --purge` removes. The user may keep other things in the root."""
        return self.root / "fleet"

    @property
    def kubeconfig(self) -> Path:
        return self.fleet / "kubeconfig"

    @property
    def purchases(self) -> Path:
        return self.fleet / "purchases.json"

    @property
    def books(self) -> Path:
        return self.fleet / "cloud.json"

    @property
    def dashboard(self) -> Path:
        """Holds its address."""
        return self.fleet / "dashboard"

    @property
    def logs(self) -> Path:
        return self.fleet / "logs"

    @property
    def lock(self) -> Path:
        """Locked for as long as the supervisor lives, and holds its process id."""
        return self.fleet / "supervisor.lock"

    @property
    def outcome(self) -> Path:
        """Written by the supervisor when it has started: empty, or why it could not."""
        return self.fleet / "started"


def load(model: type[M], path: Path) -> M:
    try:
        return parse(model, read_single(path))
    except InvalidError as error:
        raise BadInputError(f"{path}: {error}") from None


def load_or_empty(model: type[M], path: Path) -> M:
    return load(model, path) if path.exists() else model()


def save(path: Path, content: Model) -> None:
    write_atomically(path, content.model_dump_json(exclude_none=True, indent=1).encode(), durable=True)
