"""Usage totals, metrics and probes."""
