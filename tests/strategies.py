"""Hypothesis strategies that several test modules use."""

from hypothesis import strategies as st

trajectory_lengths = st.lists(st.integers(0, 120), min_size=1, max_size=7).filter(lambda lengths: max(lengths) > 1)
seeds = st.integers(0, 2**32 - 1)

# Keywords for dm.configure: the ways of splitting the same frames into blocks, tasks and chunks.
chunking_options = st.fixed_dictionaries(
    {
        "block_frames": st.integers(1, 200),
        "task_frames": st.integers(10, 400),
        "workers": st.integers(1, 3),
        "chunk_shape": st.tuples(st.integers(7, 150), st.integers(1, 4)),
    }
)
