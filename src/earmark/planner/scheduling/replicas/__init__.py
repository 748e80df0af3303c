"""Places replicas, by an integer program or one at a time."""
