"""What a cluster that Earmark does not manage costs, and what the planner would save in it."""
