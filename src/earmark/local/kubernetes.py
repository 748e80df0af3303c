"""etcd and the Kubernetes control plane, as child processes on loopback."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from earmark import processes
from earmark.errors import EarmarkError
from earmark.files.atomic import write_atomically
from earmark.kube.client import Client
from earmark.kube.errors import KubeError
from earmark.kube.kubeconfig import Kubeconfig, kubeconfig_text
from earmark.local.pki import Pki
from earmark.processes import LOOPBACK

log = logging.getLogger(__name__)

_START_SECONDS = 120
# etcd 3.4 cannot serve streaming lists. Consumable capacity lets pods share a dra.cpu device.
_FEATURES = "WatchList=false,DRAConsumableCapacity=true"


@dataclass(frozen=True)
class Etcd:
    """A running etcd, which all the local clusters share, and the certificates that reach it."""

    url: str
    pki: Pki


@dataclass(frozen=True)
class Site:
    """The folders of one cluster: where its programs come from, and where they keep their files and logs."""

    binaries: Path
    folder: Path
    logs: Path

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    def port(self, name: str) -> int:
        """Return a free port for the named use: last time's if possible, so that saved addresses keep working."""
        saved = self.folder / f"{name}.port"
        port = processes.free_port(int(saved.read_text()) if saved.exists() else None)
        write_atomically(saved, str(port).encode())
        return port

    @contextlib.asynccontextmanager
    async def running(self, program: str, flags: Sequence[str]) -> AsyncIterator[None]:
        """Run the program for as long as the block does, and start it again whenever it exits."""

        async def keep_running() -> None:
            while True:
                process = await processes.spawn([self.binaries / program, *flags], self.logs / f"{program}.log")
                try:
                    status = await process.wait()
                finally:
                    await processes.stop(process, grace=5)
                log.warning("program exited program=%s status=%d logs=%s", program, status, self.logs)
                await asyncio.sleep(1)

        async with processes.background(keep_running()):
            yield


@contextlib.asynccontextmanager
async def running_etcd(site: Site) -> AsyncIterator[Etcd]:
    """Run etcd for as long as the block does."""
    pki = Pki(site.folder / "pki").ensure()
    client_url = f"https://{LOOPBACK}:{site.port('client')}"
    peer_url = f"https://{LOOPBACK}:{site.port('peer')}"
    flags = [
        f"--data-dir={site.folder / 'data'}",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        # etcd 3.4 cannot be asked how far a watch has got, so it has to keep saying.
        "--experimental-watch-progress-notify-interval=1s",
    ]
    for prefix in ("--", "--peer-"):
        flags += [f"{prefix}cert-file={pki.certificate}", f"{prefix}key-file={pki.key}", f"{prefix}client-cert-auth"]
        flags += [f"{prefix}trusted-ca-file={pki.authority}"]
    async with site.running("etcd", flags):
        yield Etcd(client_url, pki)


@contextlib.asynccontextmanager
async def running_api_server(site: Site, etcd: Etcd, *overrides: str) -> AsyncIterator[Kubeconfig]:
    """Run kube-apiserver for as long as the block does. Yield an administrator's kubeconfig once it is ready.

    `overrides` are flags that win over the usual ones.
    """
    pki = Pki(site.folder / "pki").ensure()
    port = site.port("api")
    # A cluster that is deleted and made again must not find the old one's objects.
    prefix = hashlib.sha256(pki.authority.read_bytes()).hexdigest()[:16]
    flags = [
        f"--etcd-servers={etcd.url}",
        f"--etcd-prefix=/{prefix}",
        f"--etcd-cafile={etcd.pki.authority}",
        f"--etcd-certfile={etcd.pki.certificate}",
        f"--etcd-keyfile={etcd.pki.key}",
        f"--secure-port={port}",
        f"--bind-address={LOOPBACK}",
        f"--advertise-address={LOOPBACK}",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={pki.certificate}",
        f"--tls-private-key-file={pki.key}",
        f"--client-ca-file={pki.authority}",
        "--anonymous-auth=false",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={pki.token_key}",
        f"--service-account-signing-key-file={pki.token_key}",
        "--service-cluster-ip-range=10.96.0.0/16",
        f"--feature-gates={_FEATURES},MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        "--enable-admission-plugins=ExtendedResourceToleration",  # As on EKS and GKE.
        "--shutdown-watch-termination-grace-period=1s",
        *overrides,
    ]
    config = Kubeconfig(
        f"https://{LOOPBACK}:{port}",
        pki.authority.read_bytes(),
        certificate=pki.certificate.read_bytes(),
        key=pki.key.read_bytes(),
    )
    write_atomically(site.kubeconfig, kubeconfig_text({"local": config}))
    async with site.running("kube-apiserver", flags):
        await _await_ready(site, config)
        yield config


async def _await_ready(site: Site, config: Kubeconfig) -> None:
    async with Client(config) as client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    with contextlib.suppress(KubeError):
                        return await client.ping()
                    await asyncio.sleep(0.1)
    last_line = processes.last_line(site.logs / "kube-apiserver.log")
    raise EarmarkError(f"kube-apiserver was not ready in {_START_SECONDS} s: {last_line} (logs are in {site.logs})")


def _component_flags(site: Site) -> list[str]:
    return [
        f"--kubeconfig={site.kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        f"--feature-gates={_FEATURES}",
        "--kube-api-qps=200",
        "--kube-api-burst=200",
    ]


def running_scheduler(site: Site, *flags: str) -> contextlib.AbstractAsyncContextManager[None]:
    """Run kube-scheduler for as long as the block does."""
    return site.running("kube-scheduler", [*_component_flags(site), *flags])


def running_controller_manager(site: Site) -> contextlib.AbstractAsyncContextManager[None]:
    """Run kube-controller-manager for as long as the block does."""
    flags = [
        f"--root-ca-file={Pki(site.folder / 'pki').authority}",
        f"--flex-volume-plugin-dir={site.folder / 'plugins'}",
        # After an API server restarts, this program can see no heartbeat for a minute, and would mark healthy pods
        # not ready. A simulated machine never falls silent: it runs, or its Node is deleted.
        "--node-monitor-grace-period=24h",
    ]
    return site.running("kube-controller-manager", [*_component_flags(site), *flags])
