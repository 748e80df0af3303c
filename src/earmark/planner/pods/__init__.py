"""Nodes for ordinary pods. They share the ledger, and so every reservation and bound, with the models' replicas."""
