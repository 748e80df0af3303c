"""Decides how many replicas a deployment needs for its load."""
