"""The CapacityQuota kind."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from earmark.api.base import Column, Count, DnsLabel, Keyed, Model, Name, Names, Observed, Price, Resource, Status
from earmark.api.model_deployment import Priority
from earmark.api.model_service import Duration, milliseconds

DEFAULT_RECLAIM_TIME = timedelta(minutes=30)


class Guarantee(Model):
    """GPUs of one reservation that the team gets whenever it asks for them."""

    reservation: Name = Field(description="The name of a CapacityReservation.")
    gpus: Count


class QuotaLimits(Model):
    """The most that the team may hold. Work that runs is never stopped for a limit."""

    gpus: Count | None = Field(None, description="Reserved and rented together.")
    hourly_cost: Price | None = Field(None, description="Its share of rented nodes, in dollars an hour.")


class CapacityQuotaSpec(Model):
    """A team, what it is guaranteed, and what it may not exceed."""

    namespaces: Annotated[list[DnsLabel], Field(min_length=1, max_length=256), Keyed()]
    guaranteed: Annotated[list[Guarantee], Field(max_length=64), Keyed("reservation")] | None = None
    lend: bool = Field(True, description="Other teams may use the guaranteed GPUs that this one leaves idle.")
    reclaim_within: Duration | None = Field(
        None, description="A borrower that is still in the way after this long is stopped. Absent means 30m."
    )
    limits: QuotaLimits | None = None
    max_priority: Priority | None = Field(None, description="A higher priority counts as this one.")

    @property
    def reclaim_time(self) -> timedelta:
        within = self.reclaim_within
        return DEFAULT_RECLAIM_TIME if within is None else timedelta(milliseconds=milliseconds(within))


class ReservationUsage(Observed):
    """The team's GPUs in one reservation."""

    name: str
    guaranteed: int = 0
    used: int = 0
    borrowed: int = Field(0, description="Used beyond the guarantee.")
    lent: int = Field(0, description="Guaranteed, and used by other teams.")


class CapacityQuotaStatus(Status):
    """The team's GPUs in the last plan. A replica and its replacement count once."""

    guaranteed: int | None = None
    used: int | None = Field(None, description="Reserved and rented together, without those of spare replicas.")
    borrowed: int | None = Field(None, description="Reserved GPUs that it uses beyond its guarantees.")
    lent: int | None = Field(None, description="Its guaranteed GPUs that other teams use.")
    rented: int | None = Field(None, description="The GPUs that it uses outside reservations.")
    spare: int | None = Field(None, description="The GPUs of its spare replicas.")
    hourly_cost: str | None = Field(None, description="Its share of rented nodes. Absent if a price is unknown.")
    reservations: list[ReservationUsage] | None = None


class CapacityQuota(Resource):
    """One team's share of the fleet: guaranteed GPUs in reservations, limits, and a ceiling on priority."""

    names = Names(
        "capacityquotas",
        "earmark.dev",
        columns=(
            Column("Guaranteed", ".status.guaranteed", "integer"),
            Column("Used", ".status.used", "integer"),
            Column("Borrowed", ".status.borrowed", "integer"),
            Column("Lent", ".status.lent", "integer"),
            Column("Cost", ".status.hourlyCost"),
        ),
    )

    spec: CapacityQuotaSpec
    status: CapacityQuotaStatus = Field(default_factory=CapacityQuotaStatus)
