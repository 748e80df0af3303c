"""Runs the planner and writes its plans."""

from earmark._moved import getattr_for

__getattr__ = getattr_for(__name__)
