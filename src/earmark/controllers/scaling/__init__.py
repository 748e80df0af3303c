"""Reads the load that gateways report, and sets the count of each autoscaled deployment."""
