"""The base of the models of Kubernetes' own objects."""

from typing import Any

from pydantic import model_validator

from earmark.api.base import Observed


class Part(Observed):
    """The base of a part of a built-in object. Unknown fields and null values are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given
