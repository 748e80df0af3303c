"""A Google Cloud project: GKE and the price list, over Compute Engine."""

import base64
import re

from tests.clouds.standins.compute import PROJECT, ZONES, Compute, same_shape, url
from tests.clouds.standins.google_wire import GoogleWire
from tests.clouds.standins.server import require

SKUS = [
    ("G2 Instance Core running in Americas", "OnDemand", 24_988_212),
    ("G2 Instance Ram running in Americas", "OnDemand", 2_927_448),
    ("G2 Custom Instance Core running in Americas", "OnDemand", 999_000_000),
    ("Nvidia L4 GPU running in Americas", "OnDemand", 560_040_239),
    ("Commitment v1: Nvidia L4 GPU running in Americas for 1 Year", "Commit1Yr", 1),
    ("Spot Preemptible G2 Instance Core running in Americas", "Preemptible", 10_000_000),
    ("Spot Preemptible G2 Instance Ram running in Americas", "Preemptible", 1_000_000),
    ("Nvidia L4 GPU attached to Spot Preemptible VMs running in Americas", "Preemptible", 200_000_000),
    ("A4 Instance Core running in Americas", "OnDemand", 1),
]


class Gke:
    def __init__(self, google):
        self.google, self.compute, self.clusters, self.operations = google, google.compute, {}, {}
        self.endpoint, self.authority = "127.0.0.1:1", b"authority"

    def _later(self, cluster, effect):
        running = sum(each["_cluster"] == cluster and each["status"] != "DONE" for each in self.operations.values())
        require(running < 5, "RESOURCE_EXHAUSTED", "Too many operations are currently being executed", 429)
        name = f"operation-{next(self.compute.numbers)}"
        self.operations[name] = {"name": name, "status": "RUNNING", "_cluster": cluster, "_effect": effect}
        return self.operations[name]

    def tick(self):
        for each in self.operations.values():
            if each["status"] != "DONE":
                each["_effect"]()
                each["status"] = "DONE"

    def operations_get(self, name):
        return self.operations[name.rpartition("/")[2]]

    def clusters_get(self, name):
        require(name in self.clusters, "notFound", f"Not found: {name}.", 404)
        return self.clusters[name]

    def clusters_create(self, parent, body):
        cluster = body["cluster"]
        path, subnet = (
            f"{parent}/clusters/{cluster['name']}",
            self.compute.subnetworks_get(subnetwork=cluster["subnetwork"]),
        )
        require(path not in self.clusters, "alreadyExists", status=409)
        require(
            re.fullmatch(r"[a-z][-a-z0-9]{0,39}", cluster["name"]) and "initialNodeCount" not in cluster, "badRequest"
        )
        ranges = {cluster["ipAllocationPolicy"][f"{each}SecondaryRangeName"] for each in ("cluster", "services")}
        require(ranges <= {each["rangeName"] for each in subnet["secondaryIpRanges"]}, "badRequest")
        assert self.compute.routers_get(router=cluster["name"])["nats"], "private nodes could pull no image"
        self.clusters[path] = cluster | {"status": "PROVISIONING"}
        return self._later(path, lambda: self.start(path))

    def start(self, path):
        authority = {"clusterCaCertificate": base64.b64encode(self.authority).decode()}
        self.clusters[path] |= {"status": "RUNNING", "endpoint": self.endpoint, "masterAuth": authority}

    def clusters_delete(self, name):
        def delete():
            for each in list(cluster["nodePools"]):
                self._remove(cluster, each)
            del self.clusters[name]

        cluster = self.clusters_get(name)
        require(cluster["status"] != "STOPPING", "failedPrecondition", "Cluster is running incompatible operation")
        operation, cluster["status"] = self._later(name, delete), "STOPPING"
        return operation

    def _check_reservation(self, pool):
        affinity = pool["config"].get("reservationAffinity", {})
        if affinity.get("consumeReservationType") == "SPECIFIC_RESERVATION":
            reservation = self.compute.reservations_get(*self.compute.named_by(affinity, pool["locations"][0]))
            require(reservation.get("specificReservationRequired"), "badRequest", "The reservation cannot be targeted.")
            require(
                same_shape(reservation, pool["config"]),
                "RESOURCE_EXHAUSTED",
                "Reservation does not have enough resources",
                429,
            )
        require(not pool["config"].get("spot") or affinity["consumeReservationType"] == "NO_RESERVATION", "badRequest")

    def nodePools_create(self, parent, body):
        cluster, pool = self.clusters_get(parent), body["nodePool"]
        require(all(each["name"] != pool["name"] for each in cluster["nodePools"]), "alreadyExists", status=409)
        require(
            re.fullmatch(r"[a-z][-a-z0-9]{0,38}", pool["name"]) and set(pool["locations"]) <= set(ZONES), "badRequest"
        )
        require(
            not any(re.search(r"kubernetes\.io/|k8s\.io/", each) for each in pool["config"]["labels"]), "badRequest"
        )
        require(
            all(
                re.fullmatch(r"[-_a-z0-9]{1,63}", each)
                for pair in pool["config"]["resourceLabels"].items()
                for each in pair
            ),
            "badRequest",
        )
        self._check_reservation(pool)

        def start():
            (zone,), name = pool["locations"], f"gke-{pool['name']}"
            self.compute.managers[name] = {
                "zone": zone,
                "targetSize": pool["initialNodeCount"],
                "_managed": {},
                "_config": pool["config"],
            }
            pool.update(status="RUNNING", instanceGroupUrls=[url(PROJECT, zone, "instanceGroupManagers", name)])

        operation, pool["status"] = self._later(parent, start), "PROVISIONING"
        cluster["nodePools"].append(pool)
        return operation

    def nodePools_get(self, name):
        parent, _, pool = name.partition("/nodePools/")
        found = [each for each in self.clusters_get(parent)["nodePools"] if each["name"] == pool]
        require(found, "notFound", f"Not found: {name}.", 404)
        return found[0]

    def nodePools_update(self, name, body):
        ((field, value),) = body.items()
        config = self.nodePools_get(name)["config"]
        return self._later(name.partition("/nodePools/")[0], lambda: config.update({field: value[field]}))

    def _remove(self, cluster, pool):
        cluster["nodePools"].remove(pool)
        for each in self.compute.managers.pop(f"gke-{pool['name']}", {"_managed": []})["_managed"]:
            self.compute.instances.pop(each, None)

    def nodePools_delete(self, name):
        parent, pool = name.partition("/nodePools/")[0], self.nodePools_get(name)
        require(pool["status"] != "STOPPING", "failedPrecondition", "Cluster is running incompatible operation")
        operation, pool["status"] = self._later(parent, lambda: self._remove(self.clusters[parent], pool)), "STOPPING"
        return operation


class GoogleStandIn(GoogleWire):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.compute = folder, Compute(self)
        self.gke = Gke(self)
        self.services = {"compute": self.compute, "container": self.gke, "cloudbilling": self}

    @property
    def environment(self):
        (key := self.folder / "key.json").write_text(self.key(PROJECT))
        endpoints = {f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}": f"{self.url}/{api}/" for api in self.services}
        return endpoints | {"GOOGLE_APPLICATION_CREDENTIALS": str(key)}

    def skus_list(self, parent, pageToken=None):
        skus = (
            {
                "description": text,
                "category": {"usageType": use},
                "serviceRegions": [region],
                "pricingInfo": [
                    {"pricingExpression": {"tieredRates": [{"unitPrice": {"units": units, "nanos": nanos}}]}}
                ],
            }
            for region, units in (("us-central1", "0"), ("europe-west4", "9"))
            for text, use, nanos in SKUS
        )
        return self.paged("skus", skus, pageToken)

    def tick(self):
        with self.lock:
            self.gke.tick()
            self.compute.tick()

    def inventory(self):
        """Everything that exists, one entry each."""
        found = [kind for kind, _ in self.compute.things] + [
            each["machineType"] for each in self.compute.instances.values()
        ]
        pools = [pool for each in self.gke.clusters.values() for pool in each["nodePools"]]
        return sorted(found + ["cluster"] * len(self.gke.clusters) + ["group"] * len(pools))

    def reserve(self, name, count=2, project=PROJECT, zone=ZONES[0], shape=None, **fields):
        gpus = [{"acceleratorType": "nvidia-l4", "acceleratorCount": 1}]
        machine = {"machineType": "g2-standard-8", "guestAccelerators": gpus} | (shape or {})
        self.compute.reservations[project, zone, name] = {
            "name": name,
            "zone": url(project, zone),
            "status": "READY",
            "specificReservationRequired": True,
            "specificReservation": {"count": str(count), "instanceProperties": machine},
            "_others": 0,
        } | fields

    def their_cluster(self, name, location="us-central1"):
        """One that someone else made, with a node pool of its own."""
        path = f"projects/{PROJECT}/locations/{location}/clusters/{name}"
        self.gke.clusters[path] = {"name": name, "nodePools": [{"name": "theirs", "status": "RUNNING", "config": {}}]}
        self.gke.start(path)

    def reserve_ahead(self, name, start, end):
        self.compute.futures.append(
            {
                "zone": url(PROJECT, ZONES[0]),
                "reservationName": name,
                "reservationMode": "CALENDAR",
                "specificReservationRequired": True,
                "timeWindow": {"startTime": start, "endTime": end},
                "specificSkuProperties": {"totalCount": "2", "instanceProperties": {"machineType": "g2-standard-8"}},
                "status": {"procurementStatus": "APPROVED"},
            }
        )
        return self.compute.futures[-1]

    def serve_clusters_at(self, config):
        self.gke.endpoint, self.gke.authority = config.server.removeprefix("https://"), config.authority

    def machines(self):
        """The labels of each Node that would register."""
        with self.lock:
            managers = self.compute.managers.values()
            labelled = {name: each["_config"]["labels"] for each in managers for name in each["_managed"]}
            return {name: labelled[name] for name in self.compute.instances}
