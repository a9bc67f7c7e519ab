"""The implementation of each command other than `run`, without option parsing or printing.

The field names of the report types are the keys of the commands' `--json` output, so renaming
one is a breaking change.
"""
