"""Turns Karpenter's objects into Earmark's, and names each field that does not carry over. No I/O."""
