"""What every controller is built on: the base class, the caches and the clock."""
