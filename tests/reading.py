"""Reads objects from a local cluster as `kubectl get -o json` does, without starting kubectl.

The fleet's tests poll, and each start of kubectl takes a tenth of a second of CPU from the fleets that they wait for.
"""

import argparse
import json
import ssl
import urllib.error
import urllib.parse
import urllib.request

_ARGUMENTS = argparse.ArgumentParser(prog="kubectl get", allow_abbrev=False)
_ARGUMENTS.add_argument("kinds", help="KIND[,KIND...] or KIND/NAME")
_ARGUMENTS.add_argument("name", nargs="?")
_ARGUMENTS.add_argument("--context")
_ARGUMENTS.add_argument("--namespace", "-n", default="default")
_ARGUMENTS.add_argument("--all-namespaces", "-A", action="store_true")
_ARGUMENTS.add_argument("--selector", "-l", default="")
_ARGUMENTS.add_argument("--field-selector", default="")

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


def parse_query(*args):
    return _ARGUMENTS.parse_intermixed_args(list(map(str, args)))


class ClusterReader:
    """A client for the API server that keeps its port and certificates in a folder."""

    def __init__(self, folder):
        self._folder, self._resources = folder, {}

    def get(self, query):
        """Return the one object that the query names or a list of those that match, or None if there is none."""
        kinds, _, name = query.kinds.partition("/")
        resources = [resource for kind in kinds.split(",") for resource in self._resources_called(kind)]
        if name := name or query.name:
            return self._object(resources[0], name, query)
        items = [item for resource in resources for item in self._list(resource, query)]
        return {"items": items} if items else None

    def _object(self, resource, name, query):
        try:
            return _without_managed_fields(self._request(f"{_path(resource, query)}/{name}"))
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return None

    def _list(self, resource, query):
        selectors = urllib.parse.urlencode({"labelSelector": query.selector, "fieldSelector": query.field_selector})
        listed = self._request(f"{_path(resource, query)}?{selectors}")
        kind = {"apiVersion": listed["apiVersion"], "kind": resource["responseKind"]["kind"]}
        return [kind | _without_managed_fields(item) for item in listed["items"]]

    def _resources_called(self, word):
        """Return the resource with this name or short name, or else every resource in this category."""
        if word not in self._resources:
            served = list(self._discover())
            named = [resource for resource in served if word in _names(resource)]
            found = named[:1] or [resource for resource in served if word in resource.get("categories", [])]
            assert found, f"the server has no resource called {word}"
            self._resources[word] = found
        return self._resources[word]

    def _discover(self):
        for root in ("/api", "/apis"):
            for group in self._request(root, accept=_DISCOVERY)["items"]:
                preferred = group["versions"][0]
                prefix = "/".join(filter(None, (root, group["metadata"].get("name"), preferred["version"])))
                yield from (resource | {"prefix": prefix} for resource in preferred.get("resources", []))

    def _request(self, path, accept="application/json"):
        # These are read each time, because a cluster that is started or made again can have others.
        port, pki = int((self._folder / "api.port").read_text()), self._folder / "pki"
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(pki / "ca.crt")
        tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        request = urllib.request.Request(f"https://127.0.0.1:{port}{path}", headers={"accept": accept})
        with opener.open(request, timeout=120) as response:
            return json.load(response)


def _names(resource):
    return resource["resource"], resource["singularResource"], *resource.get("shortNames", [])


def _path(resource, query):
    in_namespace = resource["scope"] == "Namespaced" and not query.all_namespaces
    namespace = f"/namespaces/{query.namespace}" if in_namespace else ""
    return f"{resource['prefix']}{namespace}/{resource['resource']}"


def _without_managed_fields(document):
    document["metadata"].pop("managedFields", None)
    return document
