"""Where money goes unused, in a cloud account and in the fleet. No I/O."""
