"""A plan as API objects, as JSON, and as explanations."""
