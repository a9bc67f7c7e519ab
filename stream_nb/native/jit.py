"""Decorators that compile functions with numba, and the on-disk cache of their machine code."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba import extending
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.core.runtime.nrt import rtsys

#: Convert to int64. In a kernel, `int` leaves an unsigned value unsigned, and arithmetic that
#: mixes signed and unsigned 64-bit values returns a float.
to_signed = cast(Callable[[Any], int], np.int64)
#: Decorator for a function that emits LLVM IR.
intrinsic: Callable[[Any], Any] = extending.intrinsic

_njit: Any = numba.njit
_CACHE_DIRECTORY = Path(
    os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stream-nb"
)
_SOURCE_ROOT = Path(__file__).parents[2]
#: These are below this package, and no kernel refers to them.
_UNCOMPILED_MODULES = ("stream_nb.errors", "stream_nb.settings")
#: Captures the module of an absolute import, and the imported names, which may be submodules.
_IMPORT_PATTERN = re.compile(
    rb"^ *(?:from|import) (stream_nb[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE
)


class _ContentAddressedLocator(UserProvidedCacheLocator):
    """Names a kernel's cache directory for all the source that it can refer to.

    numba by itself notices a change only to the kernel's own file, and keys the cache on that
    file's path, so every new installation would compile again.
    """

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)  # type: ignore[no-untyped-call]
        directory = _CACHE_DIRECTORY / numba.__version__ / compute_cache_key(function.__module__)
        # Unlike `Path.expanduser`, this does not raise for a user without a home directory.
        self._cache_path = os.path.expanduser(directory)  # noqa: PTH111

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Any:
        locator = cls(function, source_path)
        locator.ensure_cache_path()  # type: ignore[no-untyped-call]
        return locator


class _KernelCacheImplementation(CompileResultCacheImpl):
    _locator_classes = [_ContentAddressedLocator]  # noqa: RUF012


class _KernelCache(FunctionCache):
    _impl_class = _KernelCacheImplementation

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load machine code without the slow import of numba's compiler, which it does not need."""
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)  # type: ignore[no-untyped-call]


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as an entry point that Python calls. It runs without the GIL."""
    dispatcher = _njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    _enable_caching(dispatcher)
    return cast(F, dispatcher)


def _enable_caching(dispatcher: Any) -> None:
    with suppress(OSError):  # the directory is not writable, so every start compiles
        dispatcher._cache = _KernelCache(dispatcher.__wrapped__)  # type: ignore[no-untyped-call]


def c_callback(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile `function` for C code to call, at the result's `address`."""
    callback: Any = CFunc(
        function, (signature.args, signature.return_type), locals={}, options={"_nrt": False}
    )
    _enable_caching(callback)
    callback.compile()
    return callback


def subroutine[F: Callable[..., Any]](function: F, *, forceinline: bool = False) -> F:
    """Compile `function` for calls from kernels only.

    Reference counting is disabled in it, so it cannot allocate.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, _njit(function, error_model="numpy", forceinline=forceinline, **options))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a subroutine that is always inlined, for work per byte, token or count entry."""
    return subroutine(function, forceinline=True)


def compute_cache_key(module_name: str, source_root: Path = _SOURCE_ROOT) -> str:
    """Return a digest of `module_name` and of every module of stream_nb that it imports.

    Imports are followed transitively, so the digest covers every constant and subroutine that a
    kernel of the module can refer to. Only absolute imports are followed. `source_root` is the
    directory that contains the `stream_nb` package.
    """
    digests: dict[str, bytes] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        if name not in digests and name not in _UNCOMPILED_MODULES:
            digests[name], imported_names = _scan_module(name, source_root)
            pending_names += imported_names
    # Cached code refers to its module by name, so a renamed module must not find it.
    parts = [module_name.encode(), *(digests[name] for name in sorted(digests))]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


@cache
def _scan_module(module_name: str, source_root: Path) -> tuple[bytes, tuple[str, ...]]:
    """Return the digest of a module's source, and the names of the modules that it may import.

    Both are empty if `module_name` is not a module.
    """
    base_path = source_root.joinpath(*module_name.split("."))
    candidates = (base_path.with_suffix(".py"), base_path / "__init__.py")
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return b"", ()
    source = path.read_bytes()
    imported_names = []
    for module, members in _IMPORT_PATTERN.findall(source):
        imported_names.append(module.decode())
        if source_root.joinpath(*module.decode().split(".")).is_dir():
            for member in re.findall(r"\w+", members.decode()):
                imported_names.append(f"{module.decode()}.{member}")
    return hashlib.sha256(source).digest(), tuple(imported_names)
