"""Launches the machines that the plan names, and terminates those that it gives up."""
