"""Runs replicas and stages their weights."""
