"""A workaround for CPython issue 148594, https://github.com/python/cpython/issues/148594.

``ssl`` leaves entries in OpenSSL's per-thread error queue, so the error of a closed socket is later raised on a
healthy socket of the same thread. Dask serves all connections of a process from one thread, and so loses its scheduler.

This module is a Dask preload. Its source is also sent to processes whose distmarkov may be missing or of another
version, so it imports only the standard library.
"""

import _ssl
import ctypes
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

# recv, recv_into and sendall call these.
_METHOD_NAMES = {
    ssl.SSLSocket: ("do_handshake", "read", "write", "send", "unwrap"),
    ssl.SSLObject: ("do_handshake", "read", "write", "unwrap"),
}


def _load_clear_function() -> Callable[[], None]:
    """Return a function that clears the calling thread's error queue in the libcrypto that ``_ssl`` uses."""
    # A process may hold several copies of libcrypto. A look-up through the handle of _ssl finds the one that it links.
    with suppress(AttributeError, OSError):
        function = ctypes.PyDLL(_ssl.__file__).ERR_clear_error
        function.argtypes, function.restype = [], None
        return function

    # A statically linked OpenSSL may export no symbols. set_ciphers calls ERR_clear_error when it rejects a list.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def clear_error_queue() -> None:
        with suppress(ssl.SSLError):
            context.set_ciphers("no-such-cipher")

    return clear_error_queue


def _wrap_method(method: Callable[..., Any], clear_error_queue: Callable[[], None]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        clear_error_queue()
        return method(*args, **kwargs)

    wrapper.__dict__["clears_error_queue"] = True
    return wrapper


def patch_ssl() -> None:
    """Clear OpenSSL's error queue before each TLS read, write and handshake of this process.

    Open connections are covered too. Further calls have no effect, also from another copy of this module.
    """
    clear_error_queue = _load_clear_function()
    for cls, names in _METHOD_NAMES.items():
        for name in names:
            if not hasattr(method := getattr(cls, name), "clears_error_queue"):
                setattr(cls, name, _wrap_method(method, clear_error_queue))


def dask_setup(_server: object) -> None:
    """Call `patch_ssl` when the scheduler, nanny or worker that preloads this module starts."""
    patch_ssl()


def build_patch_script() -> str:
    """Return Python source that calls `patch_ssl` without importing distmarkov."""
    return f"{Path(__file__).read_text('utf-8')}\n\npatch_ssl()\n"
