"""Compiled loops of transition counting. A pair of labels (i, j) has the key i * 2^31 + j.

Callers allocate the outputs: NumPy requests huge pages and numba does not, which would double the run time.
"""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel

type Entries = tuple[Array, Array, Array]

LABEL_BITS = 31
FOLD_BITS = 5

_BATCH_SIZE = 2048


@compile_kernel
def find_label_range(labels: Array) -> tuple[int, int]:
    """Find the minimum and the maximum of `labels` in one pass."""
    minimum = maximum = labels[0]
    for t in range(len(labels)):
        minimum, maximum = min(minimum, labels[t]), max(maximum, labels[t])
    return minimum, maximum


@compile_kernel
def split_at_folds(starts: Array, stops: Array, fold_offsets: Array, out: Array) -> int:
    """Split sorted ranges at `fold_offsets`. Write start, stop and fold to the rows of `out`, and return the count."""
    size = fold = 0
    for index in range(len(starts)):
        start = starts[index]
        while start < stops[index]:
            while fold + 2 < len(fold_offsets) and fold_offsets[fold + 1] <= start:
                fold += 1
            stop = min(stops[index], fold_offsets[fold + 1]) if fold + 2 < len(fold_offsets) else stops[index]
            out[0, size], out[1, size], out[2, size] = start, stop, fold
            start, size = stop, size + 1
    return size


@compile_kernel
def count_in_table(
    codes: Array, lag: int, starts: Array, stops: Array, folds: Array, code_bits: int, table: Array, out: Array
) -> int:
    """Count the pairs that begin in the ranges, in a zeroed `table` that is reused for each fold.

    `out` receives each distinct (i, j, fold), packed above its count in the low 31 bits. Return the number of these.
    """
    size = n_flushed = 0
    cells = np.empty(_BATCH_SIZE, np.uint32)
    for index in range(len(starts)):
        sources, targets = codes[starts[index] : stops[index]], codes[starts[index] + lag : stops[index] + lag]
        for start in range(0, len(sources), _BATCH_SIZE):
            # The cell indices are computed in a separate loop, because it vectorises and the scatter does not.
            source_batch, target_batch = sources[start : start + _BATCH_SIZE], targets[start : start + _BATCH_SIZE]
            for t in range(len(source_batch)):
                cells[t] = (source_batch[t] << code_bits) | target_batch[t]
            for cell in cells[: len(source_batch)]:
                count = table[cell]
                table[cell] = count + 1
                if count == 0:
                    out[size] = cell
                    size += 1
        if index + 1 == len(starts) or folds[index + 1] != folds[index]:
            for entry in range(n_flushed, size):
                pair = out[entry]
                out[entry] = (((pair << FOLD_BITS) | folds[index]) << LABEL_BITS) | table[pair]
                table[pair] = 0
            n_flushed = size
    return size


@compile_kernel
def pack_pairs(
    codes: Array, lag: int, starts: Array, stops: Array, folds: Array, code_bits: int, fold_bits: int, packed: Array
) -> None:
    """Fill `packed` with the bit fields (i, j, fold) of each pair that begins in the ranges."""
    offset = 0
    for index in range(len(starts)):
        sources, targets = codes[starts[index] : stops[index]], codes[starts[index] + lag : stops[index] + lag]
        fold, out = folds[index], packed[offset : offset + len(sources)]
        for t in range(len(sources)):
            out[t] = (((np.int64(sources[t]) << code_bits) | targets[t]) << fold_bits) | fold
        offset += len(sources)


@compile_kernel
def count_sorted_values(packed: Array, counts: Array) -> int:
    """Move the distinct values of the sorted `packed` to its front, fill their `counts`, and return their number."""
    index, run_length, previous = np.uint64(0), 0, packed[0]
    for t in range(len(packed)):  # branchless, because the run lengths are unpredictable
        value = packed[t]
        index += np.uint64(value != previous)
        run_length = run_length + 1 if value == previous else 1
        packed[index], counts[index], previous = value, run_length, value
    return int(index) + 1


@compile_kernel
def unpack_pairs(packed: Array, code_bits: int, fold_bits: int, first_fold: int, keys: Array, folds: Array) -> None:
    """Fill `keys` and `folds` from the bit fields (i, j, fold - `first_fold`) in `packed`."""
    for t in range(len(keys)):
        pair = np.int64(packed[t]) >> fold_bits
        keys[t] = ((pair >> code_bits) << LABEL_BITS) | (pair & ((1 << code_bits) - 1))
        folds[t] = first_fold + (packed[t] & ((1 << fold_bits) - 1))


@compile_kernel
def count_visits(keys: Array, counts: Array, codes: Array, starts: Array, stops: Array, visits: Array) -> None:
    """Add to ``visits[code]`` the `counts` of the pairs that begin with that code, and its frames in the ranges."""
    for t in range(len(keys)):
        visits[np.uint64(keys[t] >> LABEL_BITS)] += counts[t]
    for index in range(len(starts)):
        for code in codes[starts[index] : stops[index]]:
            visits[np.uint64(code)] += 1


@compile_kernel
def merge_sorted_entries(left: Entries, right: Entries, out: Entries) -> int:
    """Write the sum of two lists of (keys, folds, counts), sorted by key and fold, to `out`. Return its length."""
    (keys_a, folds_a, counts_a), (keys_b, folds_b, counts_b), (keys, folds, counts) = left, right, out
    a = b = size = np.uint64(0)
    while a < len(keys_a) and b < len(keys_b):
        is_tie = keys_a[a] == keys_b[b]
        from_a = (keys_a[a] < keys_b[b]) | (is_tie & (folds_a[a] <= folds_b[b]))
        from_b = (keys_b[b] < keys_a[a]) | (is_tie & (folds_b[b] <= folds_a[a]))
        keys[size] = min(keys_a[a], keys_b[b])
        folds[size] = (folds_a[a] * from_a) | (folds_b[b] * from_b)
        counts[size] = counts_a[a] * from_a + counts_b[b] * from_b
        a, b, size = a + np.uint64(from_a), b + np.uint64(from_b), size + np.uint64(1)
    for t in range(a, len(keys_a)):
        keys[size], folds[size], counts[size] = keys_a[t], folds_a[t], counts_a[t]
        size += np.uint64(1)
    for t in range(b, len(keys_b)):
        keys[size], folds[size], counts[size] = keys_b[t], folds_b[t], counts_b[t]
        size += np.uint64(1)
    return int(size)


@compile_kernel
def sum_over_folds(keys: Array, counts: Array, targets: Array, totals: Array, ends: Array) -> int:
    """Write the second label, the total count and the end offset of each distinct key. Return the number of keys."""
    index, total, previous = np.uint64(0), 0, keys[0]
    for t in range(len(keys)):
        key = keys[t]
        index += np.uint64(key != previous)
        total = counts[t] + (total if key == previous else 0)
        targets[index], totals[index], ends[index], previous = key & (2**LABEL_BITS - 1), total, t + 1, key
    return int(index) + 1


@compile_kernel
def find_row_ends(keys: Array, key_offsets: Array, states: Array, ends: Array) -> None:
    """Set ``ends[row]`` to the number of distinct keys, at `key_offsets`, with a first label up to ``states[row]``."""
    n_keys = 0
    for row in range(len(states)):
        while n_keys + 1 < len(key_offsets) and keys[np.uint64(key_offsets[n_keys])] >> LABEL_BITS == states[row]:
            n_keys += 1
        ends[row] = n_keys


@compile_kernel
def find_assigned_rows(labels: Array, bounds: Array, first_rows: Array, last_rows: Array) -> bool:
    """Write each column's first and last row with a label to `first_rows` and `last_rows`, which are initially -1.

    Return True if a column has a -1 between two labels of one of the trajectories that `bounds` delimits.
    """
    has_gap = False
    for index in range(len(bounds) - 1):
        start = bounds[index]
        for t in range(start, bounds[index + 1]):
            for column in range(labels.shape[1]):
                if labels[t, column] >= 0:
                    if last_rows[column] < 0:
                        first_rows[column] = t
                    has_gap |= start <= last_rows[column] < t - 1
                    last_rows[column] = t
    return has_gap


@compile_kernel
def fill_gaps(labels: Array, bounds: Array, previous_labels: Array, has_next_label: Array, out: Array) -> None:
    """Copy `labels` to `out`, replacing each -1 between two labels of a trajectory with the earlier label.

    `previous_labels` precede the first trajectory's rows. `has_next_label` is True where a label follows the last's.
    """
    current = previous_labels.copy()
    for index in range(len(bounds) - 1):
        start, stop = bounds[index], bounds[index + 1]
        for t in range(start, stop):
            for column in range(labels.shape[1]):
                label = labels[t, column] if labels[t, column] >= 0 else current[column]
                out[t, column] = current[column] = label
        for column in range(labels.shape[1]):
            current[column], t = -1, stop - 1
            if index + 2 < len(bounds) or not has_next_label[column]:
                while t >= start and labels[t, column] < 0:
                    out[t, column] = -1
                    t -= 1
