"""Operations on a Kronecker product P = P_1 (x) ... (x) P_N that never form P."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array

type FactorIndices = tuple[tuple[int, int], ...]


def find_largest_products(factors: Sequence[Array], k: int) -> list[FactorIndices]:
    """Find the `k` largest non-empty products that take at most one element from each array of `factors`.

    Each array is sorted in descending order and lies in [0, 1]. A product is returned as the (array index, element
    index) of its factors. With the arrays ordered by their first elements, every product has one parent that is no
    smaller and at most three children, so a best-first search takes O(k log k) steps for any number of arrays.

    >>> find_largest_products([np.array([0.5]), np.array([0.9, 0.2])], 3)
    [((1, 0),), ((0, 0),), ((0, 0), (1, 0))]
    """
    order = sorted((i for i, array in enumerate(factors) if len(array)), key=lambda i: -factors[i][0])
    values = [factors[i].tolist() for i in order]
    heap: list[tuple[float, int, float, FactorIndices]] = []
    tie_breaker = count()

    def push_product(prefix_value: float, prefix: FactorIndices, i: int, j: int) -> None:
        if i < len(values) and j < len(values[i]):
            heappush(heap, (-prefix_value * values[i][j], next(tie_breaker), prefix_value, (*prefix, (i, j))))

    push_product(1.0, (), 0, 0)
    products: list[FactorIndices] = []
    while heap and len(products) < k:
        negated_value, _, prefix_value, indices = heappop(heap)
        products.append(tuple(sorted((order[i], j) for i, j in indices)))
        i, j = indices[-1]
        if j == 0:
            push_product(prefix_value, indices[:-1], i + 1, 0)
        push_product(prefix_value, indices[:-1], i, j + 1)
        push_product(-negated_value, indices, i + 1, 0)
    return products


def propagate_by_squaring(matrix: Array, initial: Array, steps: Array) -> Array:
    """Compute ``initial @ matrix^n`` for each n in `steps`, with shape (len(steps), n_states)."""
    rows, power = np.tile(initial, (len(steps), 1)), matrix
    for bit in range(int(steps.max(initial=0)).bit_length()):
        if bit:
            power = power @ power
            power /= power.sum(axis=1, keepdims=True)  # otherwise the rounding error doubles with each squaring
        rows = np.where((steps >> bit & 1)[:, None] == 1, rows @ power, rows)
    return rows


def apply_factors(factors: Sequence[Array | sparse.sparray], vectors: Array) -> Array:
    """Compute ``kron(*factors) @ vectors`` one axis at a time, for `vectors` of shape (n,) or (n, m)."""
    result = vectors
    for factor in factors:  # each iteration moves its axis to the end, so the last one restores the order
        result = (factor @ result.reshape(factor.shape[1], -1)).T
    return result.reshape(-1, len(vectors)).T.reshape(vectors.shape)


def convolve_distributions(terms: Sequence[Array], n_axes: int = 1) -> Array:
    """Compute the distribution of a sum of independent non-negative integers, or of pairs of them.

    The values index the last `n_axes` axes of each term. For terms of 0 or 1, the result is the Poisson binomial
    distribution. There is no subtraction, so the tails keep their relative precision.

    >>> convolve_distributions([np.array([0.5, 0.5])] * 2).tolist()
    [0.25, 0.5, 0.25]
    """
    total = terms[0]
    for term in terms[1:]:
        shape, term_shape = total.shape[-n_axes:], term.shape[-n_axes:]
        result = np.zeros(total.shape[:-n_axes] + tuple(a + b - 1 for a, b in zip(shape, term_shape, strict=True)))
        for value in np.ndindex(term_shape):
            window: Any = (..., *(slice(start, start + size) for start, size in zip(value, shape, strict=True)))
            element: Any = (..., *(slice(start, start + 1) for start in value))
            result[window] += total * term[element]
        total = result
    return total
