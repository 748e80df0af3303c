"""A thin Kubernetes client. Nothing here is global, so one process can talk to many clusters."""
