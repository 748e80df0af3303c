"""How one controller hands a result to others. The writer holds an `Output`, and each reader a `Latest`."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """The most recent result of another controller, which can be read and watched but not changed."""

    def __init__(self, value: T | None = None) -> None:
        self._value = value
        self._subscribers: list[Callable[[T | None, T], object]] = []

    @property
    def value(self) -> T | None:
        """The result, or None until the first one is published."""
        return self._value

    def subscribe(self, subscriber: Callable[[T], object]) -> None:
        """Call the subscriber with every result from now on."""
        self.subscribe_with_previous(lambda _, value: subscriber(value))

    def subscribe_with_previous(self, subscriber: Callable[[T | None, T], object]) -> None:
        """Call the subscriber with the previous result and the new one, for every result from now on."""
        self._subscribers.append(subscriber)


class Output(Latest[T]):
    """A result as its one writer sees it."""

    def publish(self, value: T) -> None:
        """Replace the result and tell the subscribers. Call this on the event loop, and leave the value unchanged."""
        previous, self._value = self._value, value
        for subscriber in self._subscribers:
            subscriber(previous, value)


def on_each_change(latest: Latest[list[T]], subscriber: Callable[[T], object]) -> None:
    """Call the subscriber with each entry that joins or leaves a result that is a list."""

    def compare(previous: list[T] | None, current: list[T]) -> None:
        for entry in set(previous or ()) ^ set(current):
            subscriber(entry)

    latest.subscribe_with_previous(compare)
