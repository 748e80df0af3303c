from typing import Literal

from pydantic import Field

from earmark.api.base import ClusterSelector, Column, Model, Name, Names, NonEmpty, Resource, Spec
from earmark.api.rules import Rule


class AuthSecret(Model):
    name: Name
    key: Name = "HF_TOKEN"


class HuggingFace(Model):
    repo: NonEmpty
    size_gib: int = Field(alias="sizeGiB", ge=1, le=100_000)
    revision: str | None = None
    auth_secret: AuthSecret | None = None


class ModelCacheSpec(Spec):
    rules = (Rule("has(self.huggingFace)", "required when source is HuggingFace", "huggingFace"),)

    source: Literal["HuggingFace"]
    hugging_face: HuggingFace | None = None
    cluster_selector: ClusterSelector | None = None


class ModelCache(Resource):
    """Model weights to stage on clusters."""

    names = Names("modelcaches", namespaced=True, short="mc", columns=(Column("Repo", ".spec.huggingFace.repo"),))

    spec: ModelCacheSpec
