"""The flags that several commands take."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from earmark import options
from earmark.errors import BadInputError

Output = Annotated[Literal["text", "json"], Option("--output", "-o")]
Kubeconfig = Annotated[Path | None, Option(help="A control plane other than the local fleet's.")]
PodKubeconfig = Annotated[Path | None, Option(envvar="EARMARK_KUBECONFIG", help="Not needed inside a pod.")]
Binaries = Annotated[
    Path | None,
    Option(envvar="EARMARK_BINARIES", help="A folder with etcd and Kubernetes, instead of downloading them."),
]
Files = Annotated[list[Path] | None, Option("--filename", "-f", help="A file, a folder, or - for standard input.")]
MoreFiles = Annotated[list[Path] | None, Argument(metavar="[PATH]...", help="More files, as after `-f *.yaml`.")]
LogFormat = Annotated[Literal["text", "json"], Option(envvar="EARMARK_LOG_FORMAT")]
At = Annotated[
    str | None, Option(help="Plan as of this time, such as 2027-01-15T12:00:00Z. UTC unless it says otherwise.")
]
Regions = Annotated[list[str] | None, Option(help="An AWS region to read. Can be repeated.")]
Projects = Annotated[list[str] | None, Option(help="A Google project to read. Can be repeated.")]
Prices = Annotated[list[str] | None, Option(metavar="TYPE=DOLLARS", help="Your price for an hour of it.")]
SavedAt = Annotated[str | None, Option(help="When the files were saved, such as 2027-01-15T12:00:00Z.")]
DisruptionBudget = Annotated[
    int, Option(min=0, max=100, metavar="PERCENT", help="Replicas moving by choice at once. 0 saves no money.")
]
DrainLead = Annotated[
    int,
    Option(
        min=0,
        max=options.MAX_DRAIN_LEAD_MINUTES,
        metavar="MINUTES",
        help="Leave a reservation this long before the cloud reclaims it.",
    ),
]
MinSaving = Annotated[
    float, Option(min=0, max=options.MAX_MIN_SAVING, metavar="DOLLARS", help="The least that a move saves in an hour.")
]


def address(flag: str, text: str) -> tuple[str, int]:
    """Return the host and the port that the flag gives. Raise BadInputError, naming the flag, if it gives none."""
    from earmark.api.route_table import split_address

    try:
        return split_address(text)
    except ValueError:
        raise BadInputError(f"{flag}: {text!r} is not HOST:PORT") from None


def parse_time(text: str | None) -> datetime:
    """Return the time that `--at` gives, or the present if it is absent."""
    return options.time_in_utc("--at", text)
