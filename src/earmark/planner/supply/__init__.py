"""What can be launched, for whom, and at what price."""

from earmark._moved import getattr_for

__getattr__ = getattr_for(__name__)
