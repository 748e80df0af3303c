"""Reads a gateway's API keys and TLS certificates from the Secrets that it names."""

from earmark import certificates
from earmark.api import labels
from earmark.api.core import labels_of
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.route_table import KeyPair
from earmark.controllers.runtime.store import Store
from earmark.workloads.routes import callers_in

_MOST_CALLERS_NAMED = 10


def read_callers(store: Store, gateway: InferenceGateway) -> tuple[dict[str, str] | None, list[str]]:
    """Return the callers for the route table, or None if the gateway asks for no key, and what is wrong with them."""
    if not (gateway.spec.auth and gateway.spec.auth.api_key):
        return None, []
    selector = gateway.spec.auth.api_key.secret_selector
    selected = [
        store.secret(namespace, name) or {}
        for (namespace, name), secret in store.secrets.objects.items()
        if namespace == labels.SYSTEM_NAMESPACE and selector.matches(labels_of(secret))
    ]
    callers, unusable = callers_in(selected)
    problems = []
    if not callers:
        problems.append(f"no Secret in {labels.SYSTEM_NAMESPACE} gives a key, so every call is refused")
    if unusable:
        names = ", ".join(unusable[:_MOST_CALLERS_NAMED])
        problems.append(f"the keys of {names} are malformed or shared, and are refused")
    return callers, problems


def read_certificates(store: Store, gateway: InferenceGateway) -> tuple[list[KeyPair] | None, list[str]]:
    """Return the usable certificates, or None if the gateway has no TLS, and what is wrong with the rest."""
    if gateway.spec.tls is None:
        return None, []
    pairs, problems = [], []
    for reference in gateway.spec.tls.certificate_refs:
        secret = store.secret(labels.SYSTEM_NAMESPACE, reference.name) or {}
        certificate, key = secret.get("tls.crt", ""), secret.get("tls.key", "")
        if certificates.is_pair(certificate, key):
            pairs.append(KeyPair(certificate=certificate, key=key))
        else:
            problems.append(f"Secret {labels.SYSTEM_NAMESPACE}/{reference.name} has no matching tls.crt and tls.key")
    return pairs, problems
