"""Features and states from NumPy files, Zarr, text tables and array objects."""

import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import distmarkov as dm
from distmarkov.sources.ingest import plan_ingest
from distmarkov.sources.readers import array_files, lazy_arrays
from tests.sources.factories import get_codes, get_messages

VALUES = np.random.default_rng(0).random((40, 3)).astype(np.float32)


def read_rows(sources, **options):
    return [rows.tolist() for rows in plan_ingest(sources, **options).ensemble]


def write_npy(path, array):
    np.save(path, array, allow_pickle=True)
    return path


def write_text(path, content):
    path.write_text(content)
    return path


def test_reads_pyemma_state_files(tmp_path):
    paths = [write_text(tmp_path / "a.dtraj", "3\n3\n-1\n1000000000\n"), write_text(tmp_path / "b.dtraj", "7\n")]
    ens = dm.ingest([*paths, write_npy(tmp_path / "c.npy", [5, 5])], tmp_path / "store")
    assert (ens.kind, [rows.tolist() for rows in ens]) == ("states", [[3, 3, -1, 10**9], [7], [5, 5]])


def test_drops_duplicate_features_but_not_states_at_boundary(tmp_path):
    assert read_rows([[write_npy(tmp_path / "a.npy", [1, 2]), write_npy(tmp_path / "b.npy", [2, 3])]]) == [[1, 2, 2, 3]]
    assert read_rows([[write_npy(tmp_path / "a.npy", VALUES[:5]), write_npy(tmp_path / "b.npy", VALUES[4:])]]) == [
        VALUES.tolist()
    ]


@pytest.mark.parametrize("name", ["{}.npy", "{:08d}.npy"])
def test_reads_msmbuilder_directory_without_its_index(tmp_path, name):
    for index in range(12):
        write_npy(tmp_path / name.format(index), [index] * 2)
    write_text(tmp_path / "PROVENANCE.txt", "made by msmb")
    write_text(tmp_path / "meta.pandas.pickl", "not even a pickle")
    assert read_rows(tmp_path) == [[index] * 2 for index in range(12)]


def test_rows_option_selects_orientation_of_padded_array(tmp_path, data_directory):
    padded = np.array([[0, 1, -1, 2, -1], [3, 4, 5, 6, 7], [8, -1, -1, -1, -1]])
    for array in (padded, np.asfortranarray(padded)):
        path = write_npy(tmp_path / "a.npy", array)
        assert read_rows(path, rows="trajectories") == [[0, 1, -1, 2], [3, 4, 5, 6, 7], [8]]
        assert read_rows(path, rows="frames") == [padded.tolist()]
    with pytest.raises(dm.DistmarkovError, match="two ways"):
        read_rows(path)
    real_path = data_directory / "ala2-msm/Assignments.npy"
    assert read_rows(real_path, rows="trajectories") == np.load(real_path).tolist()


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_reads_npy_in_batches(tmp_path, monkeypatch, dtype, order):
    monkeypatch.setattr(array_files, "_BATCH_BYTES", 200)
    assert read_rows(write_npy(tmp_path / "a.npy", VALUES.astype(dtype, order=order)), stride=3, discard=2) == [
        VALUES[2::3].tolist()
    ]
    stacked = VALUES.reshape(2, 20, 3).astype(dtype, order=order)
    assert read_rows(write_npy(tmp_path / "b.npy", stacked), rows="trajectories", stride=2) == stacked[:, ::2].tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_npz_array_is_a_trajectory(tmp_path, save):
    save(tmp_path / "a.npz", *[VALUES[index:] for index in range(12)])
    ens = dm.ingest(tmp_path / "a.npz", tmp_path / "store", dt="1 ns", sites=["x", "x", "y"])
    assert [rows.tolist() for rows in ens] == [VALUES[index:].tolist() for index in range(12)]
    assert (ens.sites, ens.source_of(10, 4)) == (["x", "x", "y"], (f"{tmp_path}/a.npz:arr_10", 4))
    with pytest.raises(dm.DistmarkovError, match="cannot be a segment"):
        read_rows([[tmp_path / "a.npz", write_npy(tmp_path / "b.npy", VALUES)]])


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("an array was unpickled",)


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([FailOnUnpickle()]))
    for path in (write_npy(tmp_path / "a.npy", np.array([FailOnUnpickle()])), tmp_path / "a.npz"):
        with pytest.raises(dm.DistmarkovError, match="pickled objects"):
            read_rows(path)


def test_kind_option_converts_values(tmp_path):
    assert plan_ingest(write_npy(tmp_path / "a.npy", [1.0, 2.0]), kind="states").ensemble[0].dtype == np.int32
    assert plan_ingest(write_npy(tmp_path / "a.npy", [1, 2]), kind="features").ensemble.kind == "features"


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([[1.0, 2.5, 3]], {"kind": "states"}, "0.npy: it has 2.5 at frame 1; expected integer states"),
        ([[1, -2, 3]], {}, "0.npy: it has -2 at frame 1"),
        ([[1, 2**40, 3]], {}, "at frame 1"),
        ([[1, 2, np.nan, 4]], {}, "0.npy: it has nan at frame 2"),
        ([[1, 1e300]], {}, "at frame 1"),
        ([[1, 2], [1.5]], {}, "not of one kind"),
        ([VALUES, VALUES[:, :2], VALUES], {}, "1.npy: it has 2 columns, and .*0.npy has 3"),
        ([np.ones((2, 3, 3))], {}, r"shape \(2, 3, 3\)"),
        ([VALUES], {"features": "positions"}, "features= does not apply"),
        ([VALUES], {"sites": ["a"]}, "one for each column"),
    ],
    ids=[
        "fractional_state",
        "negative_state",
        "large_state",
        "nan",
        "float32_overflow",
        "mixed_kinds",
        "mixed_widths",
        "three_dimensions",
        "features_option",
        "site_count",
    ],
)
def test_rejects_invalid_array_files(tmp_path, arrays, options, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        read_rows([write_npy(tmp_path / f"{index}.npy", array) for index, array in enumerate(arrays)], **options)


def format_colvar(*blocks):
    return "".join(
        "#! FIELDS time d\n" + "".join(f"{time:f} {value + 0.5}\n" for time, value in block) for block in blocks
    )


@pytest.mark.parametrize(
    ("restart", "expected"),
    [
        ([(8, 4), (10, 5)], [[0, 1, 2, 3, 4, 5]]),
        ([(6, 3), (8, 4)], [[0, 1, 2, 3, 4]]),
        ([(4, 12), (6, 13), (8, 14)], [[0, 1, 12, 13, 14]]),
        ([(0, 3), (2, 4)], [[0, 1, 2, 3, 4]]),
        ([(0, 4), (2, 5)], [[0, 1, 2, 3], [4, 5]]),
        ([(12, 6), (14, 7)], [[0, 1, 2, 3], [6, 7]]),
    ],
    ids=["continuation", "duplicate", "rewind", "reset_with_duplicate", "reset", "jump"],
)
def test_joins_or_splits_colvar_at_restart(tmp_path, restart, expected):
    ens = plan_ingest(write_text(tmp_path / "COLVAR", format_colvar([(2 * i, i) for i in range(4)], restart))).ensemble
    assert ([(rows[:, 0] - 0.5).tolist() for rows in ens], str(ens.dt), ens.columns) == (expected, "2 ps", ["d"])


def test_new_data_set_or_missing_rows_split_trajectory(tmp_path):
    xvg = '@ xaxis label "Time (ns)"\n0 1.5\n1 2.5\n2 3.5\n&\n0 7.5\n1 8.5\n'
    assert read_rows(write_text(tmp_path / "a.xvg", xvg)) == [[[1.5], [2.5], [3.5]], [[7.5], [8.5]]]
    path = write_text(tmp_path / "a.csv", "frame,state\n0,1\n1,1\n2,2\n2,2\n3,1\n7,4\n8,5\n")
    assert (read_rows(path), plan_ingest(path).ensemble.dt) == ([[1, 1, 2, 1], [4, 5]], None)
    assert read_rows(write_text(tmp_path / "b.csv", "state\n1\n2\nstate\n3\n4\n")) == [[1, 2], [3, 4]]


def test_rejects_tables_with_different_columns(tmp_path):
    for name, header in (("a", "x,y"), ("b", "y,x"), ("c", "x,y")):
        write_text(tmp_path / f"{name}.csv", f"{header}\n1.5,2\n")
    write_text(tmp_path / "d.csv", "x,y\n1.5,2\n3,oops\n4,5\n")
    with pytest.raises(dm.DistmarkovError, match=r"(?s)b.csv: its columns are y, x.*d.csv: line 3"):
        read_rows(tmp_path)


def test_reads_real_xvg_and_colvar_files(data_directory):
    ens = plan_ingest(data_directory / "tables/gyrate.xvg").ensemble
    assert str(ens.dt) == "10 ps"
    np.testing.assert_allclose(
        ens[0], np.loadtxt(data_directory / "tables/gyrate.xvg", comments=["#", "@"])[:, 1:], rtol=1e-7
    )
    ens = plan_ingest(data_directory / "tables/COLVAR_muller_brown").ensemble
    assert "not physical" in get_messages(ens)
    assert "biased_simulation" in get_codes(ens)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_reads_zarr_array_and_group(tmp_path, version):
    zarr.create_array(tmp_path / "one.zarr", data=VALUES, chunks=(7, 2), zarr_format=version)
    assert read_rows(tmp_path / "one.zarr", stride=2) == [VALUES[::2].tolist()]
    runs = {f"run{index}": ((f"t{index}", "cv"), VALUES[index:]) for index in (10, 2)}
    xr.Dataset(runs, coords={"cv": [1, 2, 3]}).to_zarr(tmp_path / "group.zarr", zarr_format=version)
    assert read_rows(tmp_path / "group.zarr") == [VALUES[2:].tolist(), VALUES[10:].tolist()]


def test_reads_store_of_features_with_labels(tmp_path):
    labels = {"names": ["a", "b"], "columns": list("xyz"), "starts": ["s", "s"]}
    dm.from_arrays([VALUES, VALUES[:9]], "2 ns", [1, 1, 2], tmp_path / "store", **labels)
    ens = plan_ingest(tmp_path / "store", stride=2).ensemble
    assert ({name: getattr(ens, name) for name in labels}, ens.sites, str(ens.dt)) == (labels, [1, 1, 2], "4 ns")
    assert np.array_equal(ens[1], VALUES[:9:2])


def test_from_arrays_accepts_in_memory_arrays_without_copying_large_ones():
    large_array = np.zeros((100_000, 3), np.float32)
    ens = dm.from_arrays([VALUES, [], large_array, VALUES[:1].astype(np.float16)], dt="1 ps")
    assert (ens.lengths.tolist(), ens.sites, ens.kind) == ([40, 0, 100_000, 1], [0, 1, 2], "features")
    assert np.array_equal(ens[0], VALUES)
    assert np.shares_memory(ens[2], large_array)
    assert dm.from_arrays(VALUES).lengths.tolist() == [40]
    assert dm.from_arrays(VALUES.reshape(2, 20, 3)).lengths.tolist() == [20, 20]
    assert [rows.tolist() for rows in dm.from_arrays(iter([[1, -1], [True]]))] == [[1, -1], [1]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (5, "Expected a list of arrays"),
        ([[]], "no frames"),
        ([1, 2], r"shape \(\)"),
        ([["a"]], "expected floats"),
        ([[1], [1.0]], "one kind"),
        ([VALUES, VALUES[:, :2]], "Trajectory 1 has 2 columns"),
        ([da.zeros((4, 3)), VALUES[:, :2]], "Trajectory 1 has 2 columns"),
        ([[1.0], [2.0, np.inf]], "Trajectory 1 has inf at frame 1"),
        ([[1], [-5]], "Trajectory 1 has -5"),
        ([da.zeros((4, 3, 2))], "Trajectory 0 has type Array and shape"),
        (xr.Dataset({"a": ("t", [1]), "b": ("t", [1])}), "expected one"),
        ([xr.DataArray([[1.0]], coords={"cv": [name]}, dims=("t", "cv")) for name in "ab"], "other columns"),
    ],
    ids=[
        "scalar",
        "empty",
        "scalar_trajectories",
        "strings",
        "mixed_kinds",
        "mixed_widths",
        "mixed_lazy_widths",
        "infinity",
        "negative_state",
        "stack_in_list",
        "two_variables",
        "mixed_column_names",
    ],
)
def test_from_arrays_rejects_invalid_input(arrays, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.from_arrays(arrays)


def test_computes_dask_chunks_on_demand(monkeypatch):
    monkeypatch.setattr(lazy_arrays, "_BATCH_BYTES", 1)
    computed_lengths = []
    array = da.from_array(VALUES, chunks=(8, 3)).map_blocks(
        lambda rows: computed_lengths.append(len(rows)) or rows, meta=VALUES[:0]
    )
    ens = dm.from_arrays([array, VALUES[:3]])
    assert not computed_lengths
    assert np.array_equal(ens.frames.read(9, 12), VALUES[9:12])
    assert computed_lengths == [8]
    with dm.configure(block_frames=3, workers=1):
        assert np.array_equal(dm.compute(ens.select_columns([2, 0]))[0], VALUES[:, [2, 0]])
    assert len(computed_lengths) <= 6


@pytest.mark.parametrize(
    "make_array",
    [lambda array: zarr.create_array({}, data=array, chunks=(7, 2)), da.from_array, xr.DataArray],
    ids=["zarr", "dask", "xarray"],
)
def test_ingests_and_validates_lazy_arrays(tmp_path, make_array):
    ens = dm.ingest(
        [make_array(VALUES), make_array(VALUES[:2])], tmp_path / "store", dt="1 ps", stride=3, discard="2 ps"
    )
    assert ([rows.tolist() for rows in ens], str(ens.dt)) == ([VALUES[2::3].tolist()], "3 ps")
    window = pickle.loads(pickle.dumps(dm.from_arrays(make_array(VALUES)).frames.slice_rows(5, 30)))
    assert np.array_equal(window.read(2, 20), VALUES[7:25])
    with pytest.raises(dm.DistmarkovError, match="Trajectory 0 has nan at frame 3"):
        dm.from_arrays(make_array(np.where(VALUES[3, 1] == VALUES, np.nan, VALUES)))[0]
    with pytest.raises(dm.DistmarkovError, match="convert them"):
        plan_ingest(make_array(VALUES), kind="states")


def test_xarray_view_round_trips():
    ens = dm.from_arrays([VALUES[:25], VALUES[25:]], sites=["a", "a", "b"], columns=list("xyz"))
    for view in (ens.to_xarray(), ens.to_xarray().features.T):
        restored = dm.from_arrays(view)
        assert (restored.lengths.tolist(), restored.columns, restored.sites) == ([25, 15], ens.columns, ens.sites)
        assert np.array_equal(restored[1], VALUES[25:])
    assert dm.from_arrays(da.zeros((4, 10, 2), dtype=int)).lengths.tolist() == [10] * 4
