"""`earmark catalog`: a region's instance types and prices, as manifests for `plan`."""

import asyncio
import fnmatch

import yaml

from earmark.api import labels
from earmark.api.instance_type import InstanceType
from earmark.cli.output import complain, print_json
from earmark.clouds.drivers import open_driver
from earmark.errors import BadInputError
from earmark.planner.refusals import plural


def run(provider: str, region: str, project: str | None, patterns: list[str], output: str) -> None:
    """Print the region's instance types that match any of the patterns, or all of them if there is none."""
    with asyncio.Runner() as runner:
        driver = runner.run(open_driver(provider))
        catalogue = runner.run(driver.catalogue(region, project))
    if not catalogue:
        raise BadInputError(f"--region: the cloud lists no instance type in {region!r}")
    for pattern in patterns:
        if not fnmatch.filter(catalogue, pattern):
            raise BadInputError(f"no instance type in {region} matches {pattern!r}")
    names = sorted({name for pattern in patterns or ["*"] for name in fnmatch.filter(catalogue, pattern)})
    documents = [
        {
            "apiVersion": InstanceType.names.api_version,
            "kind": "InstanceType",
            "metadata": {"name": name, "annotations": {labels.FROM_CATALOGUE: "true"}},
            "spec": catalogue[name].dump(),
        }
        for name in names
    ]
    if output == "json":
        print_json({"apiVersion": "v1", "kind": "List", "items": documents})
    else:
        print(yaml.safe_dump_all(documents, sort_keys=False), end="")
    if unpriced := [name for name in names if catalogue[name].price is None]:
        complain(f"no price was found for {plural(len(unpriced), 'type')}, such as {unpriced[0]}", "warning")
