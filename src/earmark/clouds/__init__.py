"""Where clusters, machines and reservations come from."""
