"""Carry the planner's decisions out, and report what is so. One loop to a file; each is level-triggered."""
