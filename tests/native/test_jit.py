"""The key under which compiled kernels are cached."""

import re
import shutil
from pathlib import Path

import pytest

import stream_nb
from stream_nb.native.jit import compute_cache_key

PACKAGE_DIRECTORY = Path(stream_nb.__file__).parent
KERNEL_MODULES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if "\n@kernel\n" in path.read_text()
]


def copy_sources(source_root, edited_pattern=None):
    """Copy the package into `source_root`, and edit the files that match `edited_pattern`."""
    ignore = shutil.ignore_patterns("__pycache__")
    package_directory = shutil.copytree(PACKAGE_DIRECTORY, source_root / "stream_nb", ignore=ignore)
    if edited_pattern:
        paths = list(package_directory.glob(edited_pattern))
        assert paths
        for path in paths:
            path.write_text(path.read_text() + "EDITED = 1\n")
    return source_root


def find_invalidated_modules(source_root):
    return {
        module_name
        for module_name in KERNEL_MODULES
        if compute_cache_key(module_name, source_root) != compute_cache_key(module_name)
    }


def test_cache_key_does_not_depend_on_the_install_directory(tmp_path):
    assert not find_invalidated_modules(copy_sources(tmp_path))


def test_editing_a_constant_invalidates_the_kernels_of_every_package_that_imports_it(tmp_path):
    module_names = find_invalidated_modules(copy_sources(tmp_path, "model/scores.py"))

    assert {name.split(".")[1] for name in module_names} >= {"model", "learner", "messages"}


def test_editing_the_compiler_options_invalidates_every_kernel(tmp_path):
    assert find_invalidated_modules(copy_sources(tmp_path, "native/jit.py")) == set(KERNEL_MODULES)


def test_editing_the_command_line_invalidates_no_kernel(tmp_path):
    assert not find_invalidated_modules(copy_sources(tmp_path, "cli/*.py"))


@pytest.mark.parametrize(
    "statement",
    [
        "import stream_nb.package.constants",
        "from stream_nb.package import constants",
        "from stream_nb.package import (\n    other,\n    constants as alias,\n)",
        "from stream_nb.package.constants import LIMIT",
        "if TYPE_CHECKING:\n    from stream_nb.package.constants import LIMIT",
    ],
)
def test_cache_key_follows_every_form_of_import_transitively(statement, tmp_path):
    keys = set()
    for limit in (1, 2):
        source_root = tmp_path / str(limit)
        package_directory = source_root / "stream_nb/package"
        package_directory.mkdir(parents=True)
        (package_directory / "kernel.py").write_text("from stream_nb.package.middle import LIMIT\n")
        (package_directory / "middle.py").write_text(f"{statement}\n")
        (package_directory / "constants.py").write_text(f"LIMIT = {limit}\n")
        keys.add(compute_cache_key("stream_nb.package.kernel", source_root))

    assert len(keys) == 2


def test_package_has_no_relative_import_that_the_cache_key_would_miss():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        assert not re.search(r"^ *from \.+\w* ?import|^ *from \.\w", path.read_text(), re.M), path
