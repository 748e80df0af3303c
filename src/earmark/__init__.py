"""A Kubernetes control plane for GPU inference fleets that spends reserved capacity first."""

from earmark import _moved

_moved.install()
