"""Where the local fleet keeps its state and its downloads."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import orjson
import platformdirs

from earmark.api.base import Model
from earmark.api.kinds import InvalidError, parse
from earmark.errors import BadInputError
from earmark.files.atomic import write_atomically
from earmark.files.documents import read_single

M = TypeVar("M", bound=Model)


def cache_folder() -> Path:
    """Return the folder for downloads, which all of the user's fleets share."""
    return Path(os.environ.get("EARMARK_CACHE") or platformdirs.user_cache_path("earmark")).absolute()


@dataclass(frozen=True)
class Home:
    """The folder that holds one local fleet, and the paths of the files in it."""

    root: Path

    @classmethod
    def default(cls) -> Self:
        """Return the home that EARMARK_HOME names, or else the one in the user's data folder."""
        root = Path(os.environ.get("EARMARK_HOME") or platformdirs.user_data_path("earmark"))
        return cls(root.expanduser().absolute())

    @property
    def fleet(self) -> Path:
        """The folder that `down --purge` removes. The user may keep other things in the root."""
        return self.root / "fleet"

    @property
    def kubeconfig(self) -> Path:
        return self.fleet / "kubeconfig"

    @property
    def purchases(self) -> Path:
        """The file that lists what was bought from the simulated cloud."""
        return self.fleet / "purchases.json"

    @property
    def books(self) -> Path:
        """The file in which the simulated cloud records its clusters and machines."""
        return self.fleet / "cloud.json"

    @property
    def dashboard(self) -> Path:
        """The file that holds the dashboard's address."""
        return self.fleet / "dashboard"

    @property
    def logs(self) -> Path:
        return self.fleet / "logs"

    @property
    def lock(self) -> Path:
        """The file that holds the supervisor's process id, and that is locked for as long as it lives."""
        return self.fleet / "supervisor.lock"

    @property
    def outcome(self) -> Path:
        """The file that the supervisor writes when it has started. It is empty, or says why starting failed."""
        return self.fleet / "started"


def load(model: type[M], path: Path) -> M:
    """Read a file that holds one document of the model. Raise BadInputError, naming the file, if it is invalid."""
    try:
        return parse(model, read_single(path))
    except InvalidError as error:
        raise BadInputError(f"{path}: {error}") from None


def load_or_empty(model: type[M], path: Path) -> M:
    """Read the file as `load` does, or return the model's defaults if there is no such file."""
    return load(model, path) if path.exists() else model()


def load_saved(model: type[M], path: Path) -> M:
    """Read back exactly what `save` wrote, or return the model's defaults if there is no such file.

    `load` reads a user's file as the API server would, and so drops every entry whose value is null. In the simulated
    cloud's books, those entries are the machines that sit in no reservation.
    """
    if not path.exists():
        return model()
    try:
        return parse(model, orjson.loads(path.read_bytes()))
    except (InvalidError, orjson.JSONDecodeError) as error:
        raise BadInputError(f"{path}: {error}") from None


def save(path: Path, content: Model) -> None:
    """Write the model as JSON, in a way that survives a crash."""
    write_atomically(path, content.model_dump_json(exclude_none=True, indent=1).encode(), durable=True)
