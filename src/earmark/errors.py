"""Failures that a user can act on. The command line prints these without a traceback."""


class EarmarkError(Exception):
    """Something could not be done; the message says what and why."""


class BadInputError(EarmarkError):
    """A file, flag or name is wrong; the message says where."""
