"""Decides which nodes exist and where each replica runs. No I/O and no clock: the same fleet gives the same plan."""
