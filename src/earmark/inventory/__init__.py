"""Parses the clouds' records of reservations and machines, for the drivers and the audit."""
