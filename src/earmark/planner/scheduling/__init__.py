"""Finds nodes for work that has none."""
