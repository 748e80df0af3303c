"""A node group's size, read and written on its Auto Scaling group, since EKS's own figure lags."""

from datetime import UTC, datetime, timedelta

from earmark.api.base import Json
from earmark.clouds.aws.failures import sort_text
from earmark.clouds.aws.launch import MAX_GROUP_NODES
from earmark.clouds.aws.session import Region
from earmark.clouds.cloud import CloudError

_FAILURE_COUNTS_FOR = timedelta(minutes=10)
_FAILED = ("Failed", "Cancelled")


def members(scaling_group: Json) -> set[str]:
    """Return the ids of the group's instances. One that is leaving runs on for minutes, and no longer counts."""
    return {
        instance["InstanceId"]
        for instance in scaling_group.get("Instances", [])
        if not instance["LifecycleState"].startswith(("Terminat", "Detach"))
    }


class Scaling:
    """Grows Auto Scaling groups, and finds the launches that failed after the request had been accepted."""

    def __init__(self) -> None:
        self._last_before_growing: dict[str, str | None] = {}
        """Each group's newest activity when it was last asked to grow. Its failure says nothing about this try."""

    async def resize(self, aws: Region, scaling_group: Json, size: int) -> None:
        """Grow the group towards the size, or raise if its launches are failing. It never removes an instance."""
        name, desired = scaling_group["AutoScalingGroupName"], scaling_group["DesiredCapacity"]
        running, possible = len(members(scaling_group)), min(size, MAX_GROUP_NODES)
        if possible > desired or desired > running:
            answer = await aws.call("autoscaling:DescribeScalingActivities", AutoScalingGroupName=name, MaxRecords=10)
            activities = answer["Activities"]
            if possible > desired:
                self._last_before_growing[name] = activities[0]["ActivityId"] if activities else None
                await aws.call("autoscaling:SetDesiredCapacity", AutoScalingGroupName=name, DesiredCapacity=possible)
            elif failure := self._failure(name, activities):
                await self._withdraw(aws, name, possible)
                if size > running:
                    text = failure.get("StatusMessage", "a launch failed")
                    raise CloudError(sort_text(text), text)
        if size > running >= MAX_GROUP_NODES:
            raise CloudError("QuotaExceeded", f"an EKS node group holds at most {MAX_GROUP_NODES} nodes")

    def _failure(self, name: str, activities: list[Json]) -> Json | None:
        """Return the newest activity that has ended, if it failed since the group was asked to grow."""
        for activity in activities:
            if activity["ActivityId"] == self._last_before_growing.get(name):
                break
            if activity["StatusCode"] in _FAILED:
                if name in self._last_before_growing:
                    return activity
                # After a restart it is not known when the group was asked, so only a recent failure counts.
                return activity if datetime.now(UTC) - activity["StartTime"] <= _FAILURE_COUNTS_FOR else None
            if activity["StatusCode"] == "Successful" and activity.get("Description", "").startswith("Launching"):
                break
        return None

    async def _withdraw(self, aws: Region, name: str, size: int) -> None:
        """Lower the desired size of a group whose launches are failing.

        It counts the instances afresh and never goes below that, or Auto Scaling would pick a node to terminate.
        """
        if (fresh := await describe(aws, name)) is None:
            return
        keep = max(size, len(members(fresh)))
        if keep < fresh["DesiredCapacity"]:
            await aws.call("autoscaling:SetDesiredCapacity", AutoScalingGroupName=name, DesiredCapacity=keep)


async def describe(aws: Region, name: str) -> Json | None:
    """Return the record of an Auto Scaling group, or None if it does not exist."""
    answer = await aws.call("autoscaling:DescribeAutoScalingGroups", AutoScalingGroupNames=[name])
    return next(iter(answer["AutoScalingGroups"]), None)


async def terminate(aws: Region, scaling_group: Json, instance_id: str) -> None:
    """Terminate one instance of the group, and lower the group's size in the same call."""
    if instance_id in members(scaling_group):
        # Lowering the size as well, in a second call, would take a second node.
        decrement = scaling_group["DesiredCapacity"] > scaling_group["MinSize"]
        action = "autoscaling:TerminateInstanceInAutoScalingGroup"
        await aws.call(action, InstanceId=instance_id, ShouldDecrementDesiredCapacity=decrement)
