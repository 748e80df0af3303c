"""Calls that were written against the released controllers still work at their released paths."""

from earmark.controllers.context import Context, Loop
from earmark.controllers.outlook import Outlook
from earmark.controllers.reservations import read_reservation
from earmark.controllers.store import Store

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.kinds import parse
from earmark.clouds.cloud import CloudError
from earmark.controllers import manager
from tests import builders as b
from tests.planner.planning import Planned


async def no_cloud(provider, credentials):
    raise CloudError("NoCredentials", "there are none")


async def test_a_controller_is_built_from_a_context_and_shares_its_results():
    context, seen = Context(Store(None), no_cloud, None, stranded=[]), []
    outlook = Outlook(context)
    context.after_plan.append(seen.append)
    context.plan = Planned(b.machine(), b.cluster("east", b.pool()), b.deployment()).plan
    context.stranded = ["stale"]
    await outlook.reconcile(("", "fleet"))
    assert (seen, context.stranded, outlook.queue.name) == ([context.plan], [], "Outlook")


def test_a_loop_of_ones_own():
    class Mine(Loop):
        def watch(self):
            self.queue.add(("", "first"))

    loop = Mine(Context(Store(None), no_cloud, None))
    assert (loop.queue.name, loop.queue.depth, loop.store) == ("Mine", 1, loop.context.store)
    assert manager.Duty(15, observe_only=False, listen=None).lease_seconds == 15


async def test_a_function_that_takes_the_context():
    context = Context(Store(None), no_cloud, None)
    status, ready, again = await read_reservation(context, parse(CapacityReservation, b.reservation()))
    assert (status.state, ready.reason, again) == ("Unknown", "NoCredentials", 10)
