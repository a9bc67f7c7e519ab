"""The command line: option parsing and printing. The logic is in the packages below it."""

from stream_nb.cli.app import main

__all__ = ["main"]
