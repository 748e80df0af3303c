"""Moves work that is running, because it must go or because that saves money."""
