"""Explains why reserved slots are idle, and what that costs."""
