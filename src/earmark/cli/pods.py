"""The ordinary pods and DaemonSets among the manifests of a what-if."""

from earmark.api.kinds import InvalidError
from earmark.files.manifests import Manifests
from earmark.planner.platform import Daemons
from earmark.planner.pods.needs import PodNeeds
from earmark.planner.pods.population import Population, daemon_of, is_ordinary, pod_of
from earmark.planner.refusals import plural


def read_pods(given: Manifests) -> tuple[dict[str, Population], Daemons]:
    """What is invalid is added to the errors."""
    claims = {key[:3]: each for key, (_, each) in given.workloads.items() if key[0].startswith("ResourceClaim")}
    populations: dict[str, Population] = {}
    daemons: list[tuple[str | None, PodNeeds]] = []
    unlabelled = 0
    for (kind, _, _, cluster), (where, document) in sorted(given.workloads.items()):
        try:
            if kind == "DaemonSet":
                daemons.append((cluster or None, daemon_of(document)))
            elif kind == "Pod" and not cluster:
                unlabelled += 1
            elif kind == "Pod" and is_ordinary(document):
                populations.setdefault(cluster, Population()).pods.append(pod_of(document, claims, what_if=True))
        except InvalidError as error:
            given.errors.append(f"{where}: {error}")
    if unlabelled:
        given.warnings.append(
            f"{plural(unlabelled, 'Pod')} skipped: label each modelplane.ai/cluster to say where it is"
        )
    return populations, tuple(daemons)
