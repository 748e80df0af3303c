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
    """An instance that is being terminated goes on running for minutes, and no longer counts."""
    instances = scaling_group.get("Instances", [])
    return {each["InstanceId"] for each in instances if not each["LifecycleState"].startswith(("Terminat", "Detach"))}


class Scaling:
    def __init__(self) -> None:
        self._last_before_growing: dict[str, str | None] = {}
        """Each group's newest activity when it was last asked to grow. Its failure says nothing about this try."""

    async def resize(self, aws: Region, scaling_group: Json, size: int) -> None:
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
        """The newest activity that has ended, if it failed since the group was asked to grow."""
        for each in activities:
            if each["ActivityId"] == self._last_before_growing.get(name):
                break
            if each["StatusCode"] in _FAILED:
                stale = (
                    name not in self._last_before_growing
                    and datetime.now(UTC) - each["StartTime"] > _FAILURE_COUNTS_FOR
                )
                return None if stale else each
            if each["StatusCode"] == "Successful" and each.get("Description", "").startswith("Launching"):
                break
        return None

    async def _withdraw(self, aws: Region, name: str, size: int) -> None:
        """Only while launches are failing, and by a fresh count: below it, Auto Scaling would pick a node to kill."""
        if (fresh := await describe(aws, name)) and (keep := max(size, len(members(fresh)))) < fresh["DesiredCapacity"]:
            await aws.call("autoscaling:SetDesiredCapacity", AutoScalingGroupName=name, DesiredCapacity=keep)


async def describe(aws: Region, name: str) -> Json | None:
    answer = await aws.call("autoscaling:DescribeAutoScalingGroups", AutoScalingGroupNames=[name])
    return next(iter(answer["AutoScalingGroups"]), None)


async def terminate(aws: Region, scaling_group: Json, instance_id: str) -> None:
    if instance_id in members(scaling_group):
        # Lowering the size as well, in a second call, would take a second node.
        decrement = scaling_group["DesiredCapacity"] > scaling_group["MinSize"]
        action = "autoscaling:TerminateInstanceInAutoScalingGroup"
        await aws.call(action, InstanceId=instance_id, ShouldDecrementDesiredCapacity=decrement)
