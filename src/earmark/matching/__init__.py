"""Whether something is selected: CEL device selectors, tolerations and label requirements."""
