"""Optional dependencies, and the command that installs them."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec

from stream_nb.errors import UsageError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert an ImportError to a UsageError that says how to install `extra` for `feature`."""
    try:
        yield
    except ImportError:
        command = format_install_command(extra)
        raise UsageError(
            f"{feature} requires the {extra} extra. Install it with: {command}"
        ) from None


def format_install_command(extra: str) -> str:
    """Return a shell command that adds the packages of `extra` to this Python environment.

    It names those packages, because stream-nb's own source may be a wheel or a checkout that no
    longer exists, and its name in a package index may belong to another project.
    """
    try:
        requirements = metadata.requires("stream-nb") or []
    except metadata.PackageNotFoundError:  # run from a checkout that is not installed
        requirements = []
    marker_pattern = re.compile(rf"""\s*(?:;|and)\s*extra == ['"]{re.escape(extra)}['"]$""")
    packages = [
        requirement[: marker.start()]
        for requirement in requirements
        if (marker := marker_pattern.search(requirement))
    ]
    installer = (
        [sys.executable, "-m", "pip", "install"]
        if find_spec("pip")
        else ["uv", "pip", "install", "--python", sys.executable]
    )
    return shlex.join([*installer, *(packages or [f".[{extra}]"])])
