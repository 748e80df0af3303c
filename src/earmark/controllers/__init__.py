"""The controllers, which carry out the planner's decisions and report what is so. Every one is level-triggered."""
