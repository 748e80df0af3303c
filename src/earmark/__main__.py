"""Runs the command line, for `python -m earmark`."""

from earmark.cli.main import main

main()
