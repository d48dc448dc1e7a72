import numpy as np
from hypothesis import given

import distmarkov as dm
from distmarkov.engine.blocks import PassRequirements
from distmarkov.engine.passes import Statistic
from distmarkov.engine.scan import scan_blocks
from tests.strategies import chunking_options, trajectory_lengths


def list_labels(block):
    return block.data[:, 0].tolist()


@given(trajectory_lengths, chunking_options)
def test_prefixes_and_suffixes_hold_the_rows_on_either_side_in_order(lengths, chunking):
    rows = list(range(sum(lengths)))
    ens = dm.from_arrays(np.split(np.array(rows), np.cumsum(lengths)[:-1]))
    with dm.configure(**chunking):
        scan = scan_blocks(ens, Statistic("labels", list_labels, list.__add__), [])
    assert scan.prefixes == [rows[:edge] for edge in scan.edges]
    assert scan.suffixes == [rows[edge:] for edge in scan.edges]


def test_block_count_is_bounded():
    statistic = Statistic("rows", lambda block: block.n_owned, int.__add__, PassRequirements(block_bytes=1))
    scan = scan_blocks(dm.from_arrays([np.zeros(100_000, int)]), statistic, 0)
    assert scan.prefixes == scan.edges.tolist()
    assert len(scan.edges) < 1100
