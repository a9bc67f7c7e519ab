"""Older format versions, which every command reads in place and only a worker migrates.

Each field that format 2 adds defaults to its format-1 meaning, so `migrate.lua` rewrites only
`meta`, in one atomic step. It also fences format-1 workers:

- A running one has a stale commit id. Its commit is rejected, and its reload fails on the version.
- One that is loading, and has already checked the version, fails on the missing `seed`.
"""

from stream_nb.store.keys import FORMAT_VERSION

READABLE_VERSIONS = range(1, FORMAT_VERSION + 1)


def get_id_seed(meta: dict[str, str]) -> int:
    """Return the seed with which ids are hashed, given the `meta` hash of any readable version."""
    return int(meta["seed" if meta["format"] == "1" else "id_seed"])
