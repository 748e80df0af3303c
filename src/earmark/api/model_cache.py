from typing import Literal

from pydantic import Field

from earmark.api.base import ClusterSelector, Column, Model, Name, Names, NonEmpty, Observed, Resource, Spec, Status
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.rules import Rule

CachePhase = Literal["Pending", "Hydrating", "Ready", "Failed"]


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


class CacheOnCluster(Observed):
    name: str
    phase: CachePhase = "Pending"
    message: str | None = None


class CacheSummary(Observed):
    ready: str = ""


class ModelCacheStatus(Status):
    summary: CacheSummary | None = None
    clusters: list[CacheOnCluster] = []


class ModelCache(Resource):
    """Model weights to stage on clusters."""

    names = Names(
        "modelcaches",
        namespaced=True,
        short="mc",
        columns=(Column("Repo", ".spec.huggingFace.repo"), Column("Clusters", ".status.summary.ready")),
    )

    spec: ModelCacheSpec
    status: ModelCacheStatus = Field(default_factory=ModelCacheStatus)

    def selects(self, cluster: InferenceCluster) -> bool:
        wanted = self.spec.cluster_selector.match_labels if self.spec.cluster_selector else {}
        return cluster.has_cache_storage and bool(cluster.pools) and wanted.items() <= cluster.labels.items()

    def phase_on(self, cluster: str) -> CachePhase | None:
        return next((each.phase for each in self.status.clusters if each.name == cluster), None)
