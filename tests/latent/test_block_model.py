"""The block model that refines random initial labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster.hierarchy import cut_tree, linkage

from distmarkov.latent import block_model, kernels


def to_csr_arrays(dense):
    matrix = sparse.csr_array(dense)
    return matrix.indptr, matrix.indices, matrix.data


@given(st.integers(0, 2**16), st.integers(1, 30), st.integers(1, 6))
def test_block_assignment_matches_dense_formula(seed, n, k):
    rng = np.random.default_rng(seed)
    counts, log_ratios = rng.poisson(0.4, (n, n)).astype(float), -rng.random((k, k))
    initial_labels, flows = rng.integers(k, size=n, dtype=np.int32), np.zeros((k, k))
    memberships, off_diagonal = np.eye(k)[initial_labels], counts * (1 - np.eye(n))
    kernels.add_block_flows(to_csr_arrays(counts), initial_labels, flows)
    labels = kernels.assign_blocks(
        to_csr_arrays(counts), to_csr_arrays(counts.T), np.vstack([log_ratios.T, log_ratios]), initial_labels
    )
    scores = off_diagonal @ memberships @ log_ratios.T + off_diagonal.T @ memberships @ log_ratios
    assert_allclose(flows, memberships.T @ off_diagonal @ memberships)
    assert_array_equal(labels, np.where(scores.any(axis=1), scores.argmax(axis=1), initial_labels))


@pytest.mark.slow
@given(st.integers(0, 2**16), st.integers(2, 20))
def test_equal_weight_blocks_merge_like_scipy_ward_linkage(seed, n):
    rng = np.random.default_rng(seed)
    flows = rng.random((n + 2, n + 2)) ** 3
    for _ in range(3000):
        flows /= flows.sum(axis=0)
        flows /= flows.sum(axis=1, keepdims=True)
    groups = block_model.merge_blocks(flows, n // 2)
    expected = cut_tree(linkage(np.sqrt(np.hstack([flows, flows.T])), "ward"), n // 2)
    assert_array_equal(groups[:, None] == groups, expected == expected.T)
