"""The nodes of a plan in progress, their limits, and the journal that undoes a change."""
