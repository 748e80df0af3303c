"""Keeps gateways, services and endpoints in step with the replicas that serve."""
