"""Places ordinary pods, by packing one node after another."""
