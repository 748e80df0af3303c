"""A Kubernetes control plane for GPU inference fleets that spends reserved capacity first."""
