"""A provisioned cluster's VPC: private nodes in every zone, and one NAT gateway."""

import zlib
from collections.abc import Mapping
from typing import Any

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.clouds.aws.session import Region, filters, tag_filters, tag_specifications, tags_on
from earmark.clouds.ownership import cluster_name, tags_of

_MAX_ZONES = 7
_EVERYWHERE = "0.0.0.0/0"
_LISTS = {
    "vpc": "Vpcs",
    "subnet": "Subnets",
    "internet-gateway": "InternetGateways",
    "elastic-ip": "Addresses",
    "natgateway": "NatGateways",
    "route-table": "RouteTables",
}


async def zone_names(aws: Region) -> dict[str, str]:
    """This account's name for each zone id."""
    wanted = filters({"zone-type": "availability-zone"})
    zones = await aws.every("ec2:DescribeAvailabilityZones", "AvailabilityZones", Filters=wanted)
    return {each["ZoneId"]: each["ZoneName"] for each in zones}


def _ranges(name: str, zone_id: str) -> tuple[str, str] | None:
    """A zone's private /19 and public /22. They go by its id, so that a new zone moves no other."""
    index, prefix = int(zone_id.rpartition("az")[2]) - 1, _prefix(name)
    return (f"{prefix}.{index * 32}.0/19", f"{prefix}.{224 + index * 4}.0/22") if index < _MAX_ZONES else None


def _prefix(name: str) -> str:
    """Clusters rarely get the same range, so that their networks can be peered."""
    return f"10.{1 + zlib.crc32(name.encode()) % 250}"


class Network:
    def __init__(self, aws: Region, cluster: InferenceCluster) -> None:
        self._aws, self._tags, self._name = aws, tags_of(cluster), cluster_name(cluster)

    async def _owned(self, kind: str) -> list[Json]:
        wanted = {"Filter" if kind == "natgateway" else "Filters": tag_filters(self._tags)}
        found = await self._aws.every(f"ec2:Describe{_LISTS[kind]}", _LISTS[kind], **wanted)
        return [each for each in found if each.get("State") not in ("deleted", "failed")]

    async def _create(self, action: str, kind: str, tags: Mapping[str, str] | None = None, **params: Any) -> Json:
        marks = tag_specifications({"Name": self._name, **(tags or {}), **self._tags}, kind)
        answer = await self._aws.call(f"ec2:{action}", TagSpecifications=marks, **params)
        return dict(answer.get(action.removeprefix("Create"), answer))

    async def _only(self, action: str, kind: str, **params: Any) -> Json:
        found = await self._owned(kind)
        return found[0] if found else await self._create(action, kind, **params)

    async def private_subnets(self) -> dict[str, str]:
        """By zone id."""
        subnets = await self._owned("subnet")
        return {s["AvailabilityZoneId"]: s["SubnetId"] for s in subnets if "kubernetes.io/role/elb" not in tags_on(s)}

    async def ensure(self, zone_ids: list[str]) -> dict[str, str] | None:
        """Returns the private subnets by zone id, once nodes in them could reach the internet."""
        aws = self._aws
        vpc = (await self._only("CreateVpc", "vpc", CidrBlock=f"{_prefix(self._name)}.0.0/16"))["VpcId"]
        await aws.call("ec2:ModifyVpcAttribute", VpcId=vpc, EnableDnsHostnames={"Value": True})
        private, public = await self._ensure_subnets(vpc, zone_ids)
        gateway = await self._only("CreateInternetGateway", "internet-gateway")
        if not gateway.get("Attachments"):
            await aws.call("ec2:AttachInternetGateway", InternetGatewayId=gateway["InternetGatewayId"], VpcId=vpc)
        await self._ensure_routes(vpc, "public", list(public.values()), GatewayId=gateway["InternetGatewayId"])
        address = await self._only("AllocateAddress", "elastic-ip", Domain="vpc")
        placed = {"AllocationId": address["AllocationId"], "SubnetId": public[min(public)]}
        nat = await self._only("CreateNatGateway", "natgateway", **placed)
        if nat["State"] != "available":
            return None
        await self._ensure_routes(vpc, "private", list(private.values()), NatGatewayId=nat["NatGatewayId"])
        return private

    async def _ensure_subnets(self, vpc: str, zone_ids: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        present = {each["CidrBlock"]: each for each in await self._owned("subnet") if each["VpcId"] == vpc}
        sides: tuple[dict[str, str], dict[str, str]] = {}, {}
        for zone in sorted(zone_ids):
            for side, role, cidr in zip(sides, ("internal-elb", "elb"), _ranges(self._name, zone) or (), strict=False):
                place = {"VpcId": vpc, "AvailabilityZoneId": zone, "CidrBlock": cidr}
                tags = {f"kubernetes.io/role/{role}": "1"}
                subnet = present.get(cidr) or await self._create("CreateSubnet", "subnet", tags, **place)
                side[zone] = subnet["SubnetId"]
        return sides

    async def _ensure_routes(self, vpc: str, side: str, subnets: list[str], **target: str) -> None:
        name = f"{self._name}-{side}"
        found = [each for each in await self._owned("route-table") if tags_on(each).get("Name") == name]
        table = found[0] if found else await self._create("CreateRouteTable", "route-table", {"Name": name}, VpcId=vpc)
        which = {"RouteTableId": table["RouteTableId"]}
        if not any(each.get("DestinationCidrBlock") == _EVERYWHERE for each in table.get("Routes", [])):
            await self._aws.call("ec2:CreateRoute", DestinationCidrBlock=_EVERYWHERE, **which, **target)
        for subnet in sorted(set(subnets) - {each.get("SubnetId") for each in table.get("Associations", [])}):
            await self._aws.call("ec2:AssociateRouteTable", SubnetId=subnet, **which)

    async def delete(self) -> bool:
        """Returns whether it is gone. What others have put in the VPC stays, and EC2 then refuses, naming the VPC."""
        aws = self._aws
        if gateways := await self._owned("natgateway"):
            for each in gateways:
                if each["State"] != "deleting":
                    await aws.find("ec2:DeleteNatGateway", NatGatewayId=each["NatGatewayId"])
            return False
        for each in await self._owned("elastic-ip"):
            await aws.find("ec2:ReleaseAddress", AllocationId=each["AllocationId"])
        # Subnets before the gateway, so that nothing of anyone else's that still runs there is cut off.
        for each in await self._owned("subnet"):
            await aws.find("ec2:DeleteSubnet", SubnetId=each["SubnetId"])
        for each in await self._owned("route-table"):
            await aws.find("ec2:DeleteRouteTable", RouteTableId=each["RouteTableId"])
        for each in await self._owned("internet-gateway"):
            which = {"InternetGatewayId": each["InternetGatewayId"]}
            for attachment in each.get("Attachments", []):
                await aws.find("ec2:DetachInternetGateway", VpcId=attachment["VpcId"], **which)
            await aws.find("ec2:DeleteInternetGateway", **which)
        for each in await self._owned("vpc"):
            await aws.find("ec2:DeleteVpc", VpcId=each["VpcId"])
        return True
