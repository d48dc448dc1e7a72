"""Small arrays on a kernel's stack. They alias no argument, so the compiler can keep them in registers."""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic, overload

from distmarkov.arrays import Array


def allocate_matrix(indices: tuple[int, ...]) -> Array:
    """Allocate an uninitialised square matrix with a row for each of `indices`. A kernel must not return it."""
    return np.empty((len(indices), len(indices)))


@intrinsic  # type: ignore[untyped-decorator]
def _allocate_on_stack(typing_context: Any, indices: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(numba.float64), size=len(indices) ** 2)

    return numba.types.CPointer(numba.float64)(indices), generate_code


@overload(allocate_matrix, inline="always")
def _compile_allocate_matrix(indices):  # type: ignore[no-untyped-def]
    return lambda indices: numba.carray(_allocate_on_stack(indices), (len(indices), len(indices)))
