"""The numba options of all kernels, and the disk cache of compiled kernels.

numba's own cache is not used. Its key covers only the file that defines a kernel, not the kernels and constants that
are inlined from other modules. It raises on a failed write or a corrupt file. And it writes its index before the
machine code, so after a failed write the new index refers to the old code.
"""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast
from uuid import uuid4

import numba
import numpy as np
from numba.core import caching, serialize
from numba.extending import is_jitted

_log = logging.getLogger("distmarkov")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The attributes of a code object that determine its behaviour. Its file name and line numbers do not.
_CODE_ATTRIBUTES = (
    "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_argcount", "co_kwonlyargcount",
    "co_exceptiontable",
)  # fmt: skip


def _collect_names(code: CodeType) -> set[str]:
    """Return the names of the globals and attributes that `code` and the functions nested in it use."""
    return set(code.co_names).union(*(_collect_names(item) for item in code.co_consts if isinstance(item, CodeType)))


def _describe_dependencies(dispatcher: Any) -> Iterator[object]:
    """Yield the bytecode, options and constants of a kernel and of everything that it refers to, at any depth.

    These are the loaded objects, not their files, which a reinstall may have replaced since the import.
    Other packages are represented by their names and versions.
    """
    package: str = dispatcher.py_func.__module__.partition(".")[0]
    visited: dict[tuple[object, ...], int] = {}

    def is_internal(module_name: str) -> bool:
        return module_name.partition(".")[0] == package

    def describe_function(function: FunctionType) -> Iterator[object]:
        names = tuple(sorted(_collect_names(function.__code__)))
        referenced = tuple((name, function.__globals__[name]) for name in names if name in function.__globals__)
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        defaults = (function.__defaults__, function.__kwdefaults__)
        yield from describe_value((function.__code__, referenced, cells, defaults), names)

    def describe_value(value: Any, names: tuple[str, ...]) -> Iterator[object]:
        """Yield a description of `value`, limited to the attributes `names` if it is a module or class."""
        yield type(value).__name__
        is_namespace = isinstance(value, ModuleType | type)
        if is_namespace or isinstance(value, FunctionType) or is_jitted(value):
            key = (value, names if is_namespace else ())
            if key in visited:
                yield visited[key]
                return
            visited[key] = len(visited)

        if is_jitted(value):
            yield from describe_value((value.targetoptions, value.locals), ())
            yield from describe_function(value.py_func)
        elif isinstance(value, FunctionType) and is_internal(value.__module__):
            yield from describe_function(value)
        elif is_namespace and is_internal(value.__name__ if isinstance(value, ModuleType) else value.__module__):
            attributes = (*names, "_fields", "_field_defaults")  # the last two define a named tuple
            yield from describe_value(
                {name: getattr(value, name) for name in attributes if hasattr(value, name)}, names
            )
        elif isinstance(value, ModuleType):
            yield value.__name__, vars(value).get("__version__")
        elif hasattr(value, "__wrapped__"):  # an intrinsic
            yield from describe_value(value.__wrapped__, names)
        elif isinstance(value, CodeType):
            yield from describe_value([getattr(value, name) for name in _CODE_ATTRIBUTES], names)
        elif isinstance(value, dict):
            yield from describe_value(list(value.items()), names)
        elif isinstance(value, tuple | list | set | frozenset):
            yield len(value), getattr(value, "_fields", None)
            for item in value if isinstance(value, tuple | list) else sorted(value, key=repr):
                yield from describe_value(item, names)
        elif isinstance(value, np.ndarray | np.generic):
            yield value.dtype, value.shape, value.tobytes()
        elif isinstance(value, int | float | complex | str | bytes | Enum | np.dtype | numba.types.Type | None):
            yield value
        else:
            yield pickle.dumps(value)

    return describe_value(dispatcher, ())


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """One checksummed file for each signature of a kernel, named by a digest of all that the machine code depends on.

    The cache only saves time, so any failure to locate, load or save a file is logged and treated as a miss.
    """

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    @cached_property
    def _backend(self) -> Any:
        """Return numba's serializer and its choice of directory. Raises RuntimeError if no directory is writable."""
        return caching.CompileResultCacheImpl(self._dispatcher.py_func)

    def _build_path(self, signature: Any, codegen: Any) -> Path:
        """Return ``DIRECTORY/MODULE.KERNEL.PYTHON.CODE_DIGEST.TARGET_DIGEST.kernel``."""
        function = self._dispatcher.py_func
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}.{sys.implementation.cache_tag}"
        code_digest = _compute_digest([numba.__version__, np.__version__, *_describe_dependencies(self._dispatcher)])
        target_digest = _compute_digest([signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK])
        return Path(self._backend.locator.get_cache_path(), f"{name}.{code_digest}.{target_digest}.kernel")

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compilation result for `signature`, or None."""
        target_context.refresh()
        try:
            content = self._build_path(signature, target_context.codegen()).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() != checksum:  # corrupt machine code could crash the process
                raise ValueError("checksum mismatch")
            saved_signature, reduced = pickle.loads(payload)
            return self._backend.rebuild(target_context, reduced) if saved_signature == signature else None
        except Exception as error:
            _log.debug("Compiling %s, which was not loaded from the cache: %r", self._dispatcher.__name__, error)
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write the compilation `result` atomically, and delete the files of other versions of the kernel."""
        try:
            if not self._backend.check_cachable(result):
                return
            path = self._build_path(signature, result.codegen)
            name, code_digest, _, _ = path.name.rsplit(".", 3)
            for cached_path in path.parent.glob(f"{name}.*.kernel"):
                if not cached_path.name.startswith(f"{name}.{code_digest}."):
                    cached_path.unlink(missing_ok=True)
            payload = serialize.dumps((signature, self._backend.reduce(result)))
            temporary = path.with_suffix(f".{uuid4().hex}.tmp")
            try:
                temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
        except Exception as error:
            _log.debug("Could not save %s to the cache: %r", self._dispatcher.__name__, error)


def _create_dispatcher[F: Callable[..., object]](function: F, fastmath: set[str]) -> F:
    # Dask provides the parallelism, so kernels release the GIL and start no threads.
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    if is_jitted(dispatcher):  # under NUMBA_DISABLE_JIT it is the function itself
        dispatcher._cache = _KernelCache(dispatcher)
    return cast(F, dispatcher)


def compile_kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` on first use, with strict IEEE arithmetic."""
    return _create_dispatcher(function, set())


def compile_fastmath_kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` on first use, allowing sums to be reordered for vectorization."""
    return _create_dispatcher(function, {"reassoc", "contract", "nsz"})
