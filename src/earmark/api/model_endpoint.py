"""The ModelEndpoint kind."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from earmark.api.base import Column, Model, Name, Names, Resource, Spec
from earmark.api.rules import Rule

_ORIGIN = r"^https?://([A-Za-z0-9]([-A-Za-z0-9.]*[A-Za-z0-9])?|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?$"


class EndpointApi(Model):
    """The API that the backend speaks, and the path under which it serves it."""

    api_schema: Literal["OpenAI", "Anthropic"] = Field("OpenAI", alias="schema")
    prefix: Annotated[str, StringConstraints(min_length=1, max_length=512, pattern="^/")] = "/v1"


class ApiKeyRef(Model):
    """The key of a Secret that holds the backend's API key."""

    name: Name
    key: Name = "apiKey"


class ApiKey(Model):
    """Where the backend's API key is kept."""

    secret_ref: ApiKeyRef


class Credential(Model):
    """How the gateway authenticates to the backend."""

    rules = (Rule("has(self.apiKey)", "required when method is APIKey", "apiKey"),)

    method: Literal["APIKey"] = "APIKey"
    api_key: ApiKey | None = None


class ModelEndpointSpec(Spec):
    """Where the backend is, and how to call it."""

    origin: Annotated[str, StringConstraints(max_length=2048, pattern=_ORIGIN)] = Field(
        description="Scheme, host and optional port, with no path."
    )
    api: EndpointApi = Field(default_factory=EndpointApi)
    model: Name | None = Field(None, description="The name sent to the backend. Absent leaves the caller's.")
    credential: Credential | None = None


class ModelEndpoint(Resource):
    """Somewhere that a ModelService can send requests. Each serving replica has one."""

    names = Names(
        "modelendpoints",
        namespaced=True,
        short="me",
        columns=(Column("Origin", ".spec.origin"), Column("Model", ".spec.model")),
    )

    spec: ModelEndpointSpec
