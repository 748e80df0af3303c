"""The fleet's cost and usage."""
