"""An EC2NodeClass's choice of AMI, as a pool's `image`."""

from dataclasses import dataclass

from earmark.api import labels
from earmark.api.base import Json
from earmark.karpenter.fields import Field, Outcome
from earmark.karpenter.requirements import Need, allows, listed, read_needs

_AL2023 = "al2023"
_DEFAULT = "nodes run the newest release of EKS's Amazon Linux 2023"


@dataclass(frozen=True)
class Image:
    """The AMIs that an EC2NodeClass selects."""

    family: str
    """In lower case, as an alias spells it."""
    terms: Field
    choices: dict[str, list[list[Need]]] | None = None
    """Each AMI of the user's own by id, with the sets of machines that it is for. None stands for EKS's."""

    @property
    def uses_nodeadm(self) -> bool:
        return self.family == _AL2023

    @property
    def is_of_eks(self) -> bool:
        return self.family in (_AL2023, "al2", "bottlerocket")

    def for_pool(self, needs: list[Need]) -> tuple[Json, list[Need]]:
        """Return a pool's `image` if one AMI serves it, and what that AMI requires of the machines."""
        if self.choices is None:
            return {}, []
        fitting = {ami: uses for ami, uses in self.choices.items() if any(_can_both_hold(use, needs) for use in uses)}
        if len(fitting) != 1:
            found = "several AMIs, and a pool has one" if fitting else "no AMI that the input names for the pool"
            self.terms.drop(f"they select {found}, so {_DEFAULT}", "Put an AMI's id in the pool's image")
            return {}, []
        ((ami, uses),) = fitting.items()
        if not all(term["id"] for term in self.terms.items()):
            why = f"the pool keeps to {ami}, which they select now, and does not follow newer AMIs"
            self.terms.note(Outcome.APPROXIMATE, why, "Change the pool's image when you publish one")
        use = next(use for use in uses if _can_both_hold(use, needs))
        if len(listed([*needs, *use], labels.ARCH) or ()) != 1:
            why = f"the input does not say which architecture {ami} is for"
            self.terms.note(Outcome.CAUTION, why, f"Add a requirement on {labels.ARCH} to the pool")
        stated = [need.dump() for need in needs]
        return {"image": ami}, [need for need in use if need.dump() not in stated]


def _can_both_hold(of_ami: list[Need], of_pool: list[Need]) -> bool:
    """Return whether some machine may meet both, as far as the values that they list can tell."""
    both = [*of_ami, *of_pool]
    return all(
        allows(of_pool, need.key, None) if need.operator == "DoesNotExist" else listed(both, need.key) != []
        for need in of_ami
    )


def image_of(node_class: Field) -> Image:
    """Read an EC2NodeClass's `amiFamily` and `amiSelectorTerms`. Raises MalformedError."""
    stated_family, terms = node_class["spec"]["amiFamily"], node_class["spec"]["amiSelectorTerms"]
    terms.settle_items("alias", "id", "name", "owner", "ssmParameter", "tags")
    aliases = [term["alias"] for term in terms.items() if term["alias"]]
    alias_family, _, version = aliases[0].text().partition("@") if aliases else ("", "", "")
    family = (stated_family.text() or alias_family or _AL2023).lower()
    if family != _AL2023:
        cure = "Check that your pods and agents run on it, or put an AMI that starts with nodeadm in the pool's image"
        for field in (stated_family, terms):
            field.drop(f"{_DEFAULT}, and not {family[:63]}", cure)
        return Image(family, terms)
    if aliases and version != "latest":
        cure = "To pin it, put the release in the pool's image, as in 1.35.0-20261003"
        aliases[0].drop(f"a release's name begins with its Kubernetes version, which is not here, so {_DEFAULT}", cure)
    if aliases or not terms.items():
        return Image(family, terms)
    choices: dict[str, list[list[Need]]] = {}
    for ami in node_class["status"]["amis"].items():
        choices.setdefault(ami["id"].required_text(), []).append(read_needs(ami["requirements"]))
    if not choices and all(term["id"] for term in terms.items()):
        choices = {term["id"].text(): [[]] for term in terms.items()}
    return Image(family, terms, choices)
