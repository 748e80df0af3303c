"""What an hour of a machine costs, as far as anyone has said."""

from dataclasses import dataclass, field

from earmark.inventory.account import Offer

HOURS_PER_MONTH = 730


@dataclass
class Prices:
    stated: dict[str, float] = field(default_factory=dict)
    """By instance type. The user's own figures have the last word."""
    listed: dict[tuple[str | None, str], float] = field(default_factory=dict)
    """By region, or None for any, and instance type."""

    def of(self, offer: Offer) -> float | None:
        if (name := offer.instance_type) in self.stated or offer.has_attached_gpus:
            return self.stated.get(name)
        return self.listed.get((offer.region, name), self.listed.get((None, name)))


def costs(hourly: float | None) -> dict[str, float | None]:
    if hourly is None:
        return {"hourlyCost": None, "monthlyCost": None}
    return {"hourlyCost": round(hourly, 6), "monthlyCost": round(hourly * HOURS_PER_MONTH, 2)}
