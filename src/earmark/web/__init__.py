"""The dashboard: a read-only page, and the JSON behind it."""
