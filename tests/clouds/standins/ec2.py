"""EC2: networks, launch templates, reservations and instances."""

import ipaddress
import itertools
from collections import defaultdict

from tests.clouds.standins.server import RefusalError, require

# Names do not follow ids, as in a real account.
ZONES = {"use1-az4": "us-east-1a", "use1-az1": "us-east-1b", "use1-az3": "us-east-1c"}


def shape(name, cpus, gib, gpu=None, cards=1, adapters=0, zones=tuple(ZONES)):
    network = {"MaximumNetworkCards": cards, "MaximumNetworkInterfaces": 4, "Ipv4AddressesPerInterface": 15}
    return {
        "InstanceType": name,
        "VCpuInfo": {"DefaultVCpus": cpus},
        "MemoryInfo": {"SizeInMiB": gib * 1024},
        "ProcessorInfo": {"SupportedArchitectures": ["x86_64"]},
        "NetworkInfo": network
        | {"EfaSupported": bool(adapters), "EfaInfo": {"MaximumEfaInterfaces": adapters} if adapters else None},
        "GpuInfo": gpu and {"Gpus": [{"Manufacturer": "NVIDIA", "MemoryInfo": {"SizeInMiB": 22888}} | gpu]},
        "_zones": zones,
    }


SHAPES = {
    each["InstanceType"]: each
    for each in (
        shape("m6i.large", 2, 8),
        shape("g6.xlarge", 4, 16, {"Name": "L4", "Count": 1}),
        shape("g6f.large", 2, 8, {"Name": "L4", "Count": 0, "LogicalGpuCount": 1, "GpuPartitionSize": 0.125}),
        shape("p5.48xlarge", 192, 2048, {"Name": "H100", "Count": 8}, 32, 32, zones=["use1-az4"]),
        shape("p6-b300.48xlarge", 192, 4096, {"Name": "B300", "Count": 8}, 17, 16),
    )
}


def tags_of(resource):
    return {each["Key"]: each["Value"] for each in resource.get("Tags") or []}


def _tags(specifications, kind):
    return [tag for each in specifications or [] if each["ResourceType"] == kind for tag in each["Tags"]]


def _matching(resources, filters):
    def value(resource, name):
        return (
            resource["State"]["Name"] if name == "instance-state-name" else tags_of(resource).get(name.split("tag:")[1])
        )

    return [each for each in resources if all(value(each, f["Name"]) in f["Values"] for f in filters or [])]


class Ec2:
    def __init__(self, aws):
        self.aws, self.things, self.numbers = aws, defaultdict(dict), itertools.count(1)
        self.reservations, self.instances, self.shortage = {}, {}, None

    def make(self, kind, id_field, specifications, **fields):
        name = f"{kind}-{next(self.numbers):08x}"
        require(all(each["ResourceType"] == kind for each in specifications or []), "InvalidParameterValue")
        self.things[kind][name] = {id_field: name, "Tags": _tags(specifications, kind)} | fields
        return self.things[kind][name]

    def get(self, kind, name):
        require(name in self.things[kind], f"Invalid{kind.title().replace('-', '')}ID.NotFound")
        return self.things[kind][name]

    def drop(self, kind, name, users=()):
        self.get(kind, name)
        require(not any(users), "DependencyViolation", f"{name} has dependencies and cannot be deleted")
        del self.things[kind][name]

    def listed(self, kind, key, filters, token):
        return self.aws.paged(key, _matching(self.things[kind].values(), filters), token)

    def live(self, kind):
        return [each for each in self.things[kind].values() if each.get("State") != "deleted"]

    def tick(self):
        for each in self.things["natgateway"].values():
            each["State"] = {"pending": "available", "deleting": "deleted"}.get(each["State"], each["State"])

    def DescribeAvailabilityZones(self, Filters):
        return {"AvailabilityZones": [{"ZoneId": zone, "ZoneName": name} for zone, name in ZONES.items()]}

    def CreateVpc(self, CidrBlock, TagSpecifications=None):
        return {"Vpc": self.make("vpc", "VpcId", TagSpecifications, CidrBlock=CidrBlock)}

    def ModifyVpcAttribute(self, VpcId, EnableDnsHostnames):
        self.get("vpc", VpcId)["_hostnames"] = EnableDnsHostnames["Value"]

    def DescribeVpcs(self, Filters, NextToken=None):
        return self.listed("vpc", "Vpcs", Filters, NextToken)

    def DeleteVpc(self, VpcId):
        inside = [each["VpcId"] for kind in ("subnet", "route-table") for each in self.live(kind)]
        attached = [each["VpcId"] for gateway in self.live("internet-gateway") for each in gateway["Attachments"]]
        self.drop("vpc", VpcId, [VpcId in inside + attached])

    def CreateSubnet(self, VpcId, CidrBlock, AvailabilityZoneId, TagSpecifications=None):
        wanted, siblings = ipaddress.ip_network(CidrBlock), [s for s in self.live("subnet") if s["VpcId"] == VpcId]
        require(wanted.subnet_of(ipaddress.ip_network(self.get("vpc", VpcId)["CidrBlock"])), "InvalidSubnet.Range")
        require(
            not any(wanted.overlaps(ipaddress.ip_network(s["CidrBlock"])) for s in siblings), "InvalidSubnet.Conflict"
        )
        place = {"AvailabilityZoneId": AvailabilityZoneId, "AvailabilityZone": ZONES[AvailabilityZoneId]}
        return {"Subnet": self.make("subnet", "SubnetId", TagSpecifications, VpcId=VpcId, CidrBlock=CidrBlock, **place)}

    def DescribeSubnets(self, Filters=None, SubnetIds=None, NextToken=None):
        if SubnetIds:
            return {"Subnets": [self.get("subnet", each) for each in SubnetIds]}
        return self.listed("subnet", "Subnets", Filters, NextToken)

    def DeleteSubnet(self, SubnetId):
        machines = [each for each in self.instances.values() if each["State"]["Name"] == "running"]
        used = [each["SubnetId"] for each in (*self.live("natgateway"), *machines, *self.aws.efs.targets.values())]
        used += [
            each for cluster in self.aws.eks.clusters.values() for each in cluster["resourcesVpcConfig"]["subnetIds"]
        ]
        self.drop("subnet", SubnetId, [SubnetId in used])
        for table in self.live("route-table"):
            table["Associations"] = [each for each in table["Associations"] if each["SubnetId"] != SubnetId]

    def CreateInternetGateway(self, TagSpecifications):
        return {
            "InternetGateway": self.make("internet-gateway", "InternetGatewayId", TagSpecifications, Attachments=[])
        }

    def DescribeInternetGateways(self, Filters, NextToken=None):
        return self.listed("internet-gateway", "InternetGateways", Filters, NextToken)

    def AttachInternetGateway(self, InternetGatewayId, VpcId):
        require(not self.get("internet-gateway", InternetGatewayId)["Attachments"], "Resource.AlreadyAssociated")
        self.get("internet-gateway", InternetGatewayId)["Attachments"] = [{"VpcId": VpcId}]

    def DetachInternetGateway(self, InternetGatewayId, VpcId):
        require(not any(each["VpcId"] == VpcId for each in self.live("natgateway")), "DependencyViolation")
        self.get("internet-gateway", InternetGatewayId)["Attachments"].remove({"VpcId": VpcId})

    def DeleteInternetGateway(self, InternetGatewayId):
        self.drop("internet-gateway", InternetGatewayId, self.get("internet-gateway", InternetGatewayId)["Attachments"])

    def AllocateAddress(self, Domain, TagSpecifications):
        return {"AllocationId": self.make("elastic-ip", "AllocationId", TagSpecifications)["AllocationId"]}

    def DescribeAddresses(self, Filters):
        return {"Addresses": _matching(self.live("elastic-ip"), Filters)}

    def ReleaseAddress(self, AllocationId):
        self.drop("elastic-ip", AllocationId, [each["_address"] == AllocationId for each in self.live("natgateway")])

    def CreateNatGateway(self, AllocationId, SubnetId, TagSpecifications, ClientToken):
        require(self._route_of(SubnetId).get("GatewayId"), "Gateway.NotAttached")
        fields = {"SubnetId": SubnetId, "VpcId": self.get("subnet", SubnetId)["VpcId"], "_address": AllocationId}
        return {"NatGateway": self.make("natgateway", "NatGatewayId", TagSpecifications, State="pending", **fields)}

    def DescribeNatGateways(self, Filter, NextToken=None):
        return self.listed("natgateway", "NatGateways", Filter, NextToken)

    def DeleteNatGateway(self, NatGatewayId):
        self.get("natgateway", NatGatewayId)["State"] = "deleting"

    def CreateRouteTable(self, VpcId, TagSpecifications, ClientToken):
        fields = {"VpcId": VpcId, "Routes": [], "Associations": []}
        return {"RouteTable": self.make("route-table", "RouteTableId", TagSpecifications, **fields)}

    def DescribeRouteTables(self, Filters, NextToken=None):
        return self.listed("route-table", "RouteTables", Filters, NextToken)

    def CreateRoute(self, RouteTableId, **route):
        require(not self.get("route-table", RouteTableId)["Routes"], "RouteAlreadyExists")
        self.get("route-table", RouteTableId)["Routes"].append(route)

    def AssociateRouteTable(self, RouteTableId, SubnetId):
        require(not self._route_of(SubnetId), "Resource.AlreadyAssociated")
        self.get("route-table", RouteTableId)["Associations"].append({"SubnetId": SubnetId})

    def DeleteRouteTable(self, RouteTableId):
        self.drop("route-table", RouteTableId, self.get("route-table", RouteTableId)["Associations"])

    def _route_of(self, subnet):
        tables = (each for each in self.live("route-table") if {"SubnetId": subnet} in each["Associations"])
        return next((route for table in tables for route in table["Routes"]), {})

    def reaches_internet(self, subnet):
        return self.get("subnet", subnet).get("_theirs") or "NatGatewayId" in self._route_of(subnet)

    def CreateLaunchTemplate(self, LaunchTemplateName, LaunchTemplateData, TagSpecifications, ClientToken=None):
        names = [each["LaunchTemplateName"] for each in self.live("launch-template")]
        require(LaunchTemplateName not in names, "InvalidLaunchTemplateName.AlreadyExistsException")
        fields = {"LaunchTemplateName": LaunchTemplateName, "_data": LaunchTemplateData}
        return {"LaunchTemplate": self.make("launch-template", "LaunchTemplateId", TagSpecifications, **fields)}

    def DescribeLaunchTemplates(self, Filters, NextToken=None):
        return self.listed("launch-template", "LaunchTemplates", Filters, NextToken)

    def DeleteLaunchTemplate(self, LaunchTemplateId):
        in_use = [each.get("launchTemplate", {}).get("id") for each in self.aws.eks.groups.values()]
        assert LaunchTemplateId not in in_use, "EC2 allows this, and the node group is then broken for good"
        self.drop("launch-template", LaunchTemplateId)

    def CreatePlacementGroup(self, GroupName, Strategy, TagSpecifications):
        require(
            all(each["GroupName"] != GroupName for each in self.live("placement-group")),
            "InvalidPlacementGroup.Duplicate",
        )
        self.make("placement-group", "GroupId", TagSpecifications, GroupName=GroupName, Strategy=Strategy)

    def DescribePlacementGroups(self, Filters):
        return {"PlacementGroups": _matching(self.live("placement-group"), Filters)}

    def DeletePlacementGroup(self, GroupName):
        (found,) = (each for each in self.live("placement-group") if each["GroupName"] == GroupName)
        self.drop("placement-group", found["GroupId"])

    def DescribeInstanceTypes(self, InstanceTypes=(), MaxResults=None, NextToken=None):
        require(set(InstanceTypes) <= SHAPES.keys(), "InvalidInstanceType", f"{InstanceTypes} do not exist")
        return self.aws.paged("InstanceTypes", map(SHAPES.get, InstanceTypes or SHAPES), NextToken)

    def DescribeInstanceTypeOfferings(self, LocationType, Filters, NextToken=None):
        zones = SHAPES[Filters[0]["Values"][0]]["_zones"]
        return self.aws.paged("InstanceTypeOfferings", ({"Location": each} for each in zones), NextToken)

    def DescribeSpotPriceHistory(self, ProductDescriptions, StartTime, MaxResults, NextToken=None):
        prices = ({"InstanceType": "g6.xlarge", "SpotPrice": each} for each in ("0.3", "0.4", "0.35"))
        return self.aws.paged("SpotPriceHistory", prices, NextToken)

    def _available(self, reservation):
        inside = [
            each
            for each in self.instances.values()
            if each.get("CapacityReservationId") == reservation["CapacityReservationId"]
        ]
        return (
            reservation["TotalInstanceCount"] - reservation["_others"] - len(inside)
            if reservation["State"] == "active"
            else 0
        )

    def _described(self, reservation):
        """Until a Capacity Block starts, its counts are 0 and a tag has its size."""
        record = reservation | {"AvailableInstanceCount": self._available(reservation)}
        if record.get("ReservationType") == "capacity-block" and record["State"] in ("payment-pending", "scheduled"):
            key = "aws:ec2capacityreservation:incrementalRequestedQuantity"
            size = {"Key": key, "Value": str(record["TotalInstanceCount"])}
            record |= {"TotalInstanceCount": 0, "Tags": [*record.get("Tags", ()), size]}
        return record

    def DescribeCapacityReservations(self, CapacityReservationIds=(), MaxResults=None, NextToken=None):
        require(not (CapacityReservationIds and MaxResults), "InvalidParameterCombination")
        require(set(CapacityReservationIds) <= self.reservations.keys(), "InvalidCapacityReservationId.NotFound")
        found = map(self.reservations.get, CapacityReservationIds or self.reservations)
        return self.aws.paged("CapacityReservations", map(self._described, found), NextToken)

    def DescribeInstances(self, Filters, MaxResults, NextToken=None):
        launches = ({"Instances": [each]} for each in _matching(self.instances.values(), Filters))
        return self.aws.paged("Reservations", launches, NextToken)

    def launch(self, data, instance_type, subnet, *, spot):
        """As Auto Scaling would. A refusal is text, with no code."""
        zone = self.get("subnet", subnet)["AvailabilityZoneId"]
        wish = data.get("CapacityReservationSpecification", {})
        placement = data.get("Placement", {})

        def fits(reservation):
            group = reservation.get("PlacementGroupArn", "/").partition("/")[2]
            same = (reservation["InstanceType"], reservation["AvailabilityZoneId"]) == (instance_type, zone)
            return same and group in ("", placement.get("GroupName")) and self._available(reservation) > 0

        if target := wish.get("CapacityReservationTarget", {}).get("CapacityReservationId"):
            inside = self.reservations.get(target, {"State": "gone"})
            require(
                inside["State"] == "active",
                f"The capacity reservation {target} is not active. Launching EC2 instance failed.",
            )
            on_block = data.get("InstanceMarketOptions", {}).get("MarketType") == "capacity-block"
            require(
                on_block == (inside.get("ReservationType") == "capacity-block"), "The market type option is not valid."
            )
            require(
                fits(inside), "The requested reservation does not have sufficient compatible and available capacity."
            )
        else:
            opened = (
                each for each in self.reservations.values() if each["InstanceMatchCriteria"] == "open" and fits(each)
            )
            inside = (
                next(opened, {}) if wish.get("CapacityReservationPreference", "open") == "open" and not spot else {}
            )
            if self.shortage and not inside and instance_type != "m6i.large":
                raise RefusalError(self.shortage)
        number = next(self.numbers)
        self.instances[f"i-{number:08x}"] = {
            "InstanceId": f"i-{number:08x}",
            "InstanceType": instance_type,
            "PrivateDnsName": f"ip-10-0-0-{number}.ec2.internal",
            "SubnetId": subnet,
            "State": {"Name": "running"},
            "Placement": {"AvailabilityZone": ZONES[zone]},
            "CapacityReservationSpecification": wish,
            "CapacityReservationId": inside.get("CapacityReservationId"),
            "Tags": _tags(data.get("TagSpecifications"), "instance"),
        }
        return f"i-{number:08x}"

    def terminate(self, instance):
        self.instances[instance] |= {"State": {"Name": "terminated"}, "CapacityReservationId": None}
