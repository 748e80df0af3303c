"""What must run: deployments, their replicas, and ordinary pods."""

from earmark._moved import getattr_for

__getattr__ = getattr_for(__name__)
