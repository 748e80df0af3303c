"""The caches of what anybody's pods refer to on a workload cluster. Earmark can do without each of them."""

from http import HTTPStatus

from earmark.controllers.runtime.trimming import REFERENCED_TRIMS
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.kube.informer import Informer


class ReferencedCaches:
    """One informer for each such kind. A kind that cannot be listed is reported, and does not stop the connection."""

    def __init__(self, client: Client) -> None:
        self.informers = {api: Informer(client, api) for api in REFERENCED_TRIMS}
        for api, informer in self.informers.items():
            informer.trim = REFERENCED_TRIMS[api]

    @property
    def are_tried(self) -> bool:
        """Whether the first list of every kind has ended, one way or the other."""
        return all(informer.tried.is_set() for informer in self.informers.values())

    async def until_tried(self) -> None:
        for informer in self.informers.values():
            await informer.tried.wait()

    @property
    def readable(self) -> list[Informer]:
        return [informer for informer in self.informers.values() if not _is_unreadable(informer)]

    @property
    def unreadable(self) -> list[Informer]:
        return list(filter(_is_unreadable, self.informers.values()))


def _is_unreadable(informer: Informer) -> bool:
    """Through a failure that may pass, what was last seen of a kind stands."""
    error = informer.error
    is_denied = isinstance(error, ApiError) and error.code == HTTPStatus.FORBIDDEN
    return is_denied or (error is not None and not informer.objects)
