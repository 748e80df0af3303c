"""Which offerings a deployment's engine may use: those that its constraints allow, and whose machine it fits."""

from earmark.planner.demand.constraints import Constraints
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.supply.filters import Refused as Refused
from earmark.planner.supply.supply import Supply


def allowed(
    supply: Supply, constraints: Constraints, engine: EngineShape | None = None, *, running: bool = False
) -> int:
    """Return the mask of the offerings that the engine may use. Without one, only the constraints count."""
    mask = supply.filter.allowed(constraints, running=running)
    return mask & supply.fitting(engine) if engine else mask


def refusals(
    supply: Supply, constraints: Constraints, engine: EngineShape | None = None, *, running: bool = False
) -> Refused:
    """Yield the reasons against the other offerings, the most telling first."""
    yield from supply.filter.cluster_selector(constraints.cluster_labels or ())
    if engine:
        yield from supply.misfits(engine)
    yield from supply.filter.refusals(constraints, running=running)
