"""Renders the Kubernetes objects that Earmark puts on workload clusters. No I/O."""
