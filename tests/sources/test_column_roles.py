"""Angles, increasing columns, biases and the column options, in text tables and NumPy files alike."""

import struct

import numpy as np
import pytest

import distmarkov as dm
from tests.sources.factories import get_codes, get_messages, plan_coordinates, write_trajectory

ROW_COUNT = 400
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(ROW_COUNT, 2))
FRAMES = np.arange(ROW_COUNT)
ANGLE = np.angle(-np.exp(0.3j * NOISE[:, 0]))  # a well at pi, on both sides of the boundary


@pytest.fixture(params=["npy", "npz", "dat"])
def write_values(request, tmp_path):
    def write_file(values, stem="a"):
        path = tmp_path / f"{stem}.{request.param}"
        {"npy": np.save, "npz": np.savez, "dat": np.savetxt}[request.param](path, values)
        return path

    return write_file


def plan_ensemble(sources, **options):
    return dm.plan_ingest(sources, **options).ensemble


def write_table(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), header=header, comments="")
    return path


@pytest.mark.parametrize(("period", "lower"), [(2 * np.pi, -np.pi), (2 * np.pi, 0), (360, -180), (360, 0)])
def test_column_that_wraps_becomes_cosine_and_sine(write_values, period, lower):
    values = (ANGLE / (2 * np.pi) * period + period / 2) % period + lower
    ens, radians = plan_ensemble(write_values(np.c_[NOISE[:, 1], values])), values * 2 * np.pi / period
    assert (list(ens.columns), list(ens.sites)) == (["0", "cos(1)", "sin(1)"], [0, 1, 1])
    np.testing.assert_allclose(ens[0], np.c_[NOISE[:, 1], np.cos(radians), np.sin(radians)], atol=1e-5)


def test_angle_that_jumps_between_opposite_wells_is_periodic(write_values):
    psi = np.where(FRAMES % 20 < 2, -30, 160) + 20 * NOISE[:, 0]
    assert list(plan_ensemble(write_values((psi + 180) % 360 - 180)).columns) == ["cos(0)", "sin(0)"]


def test_angle_in_a_later_file_changes_the_stored_columns(write_values, tmp_path):
    paths = [write_values(0.1 * NOISE[:, 1], "a"), write_values(ANGLE, "b")]
    assert dm.sync_store(paths[:1], tmp_path / "store").ensemble.n_columns == 1
    ens = dm.sync_store(paths, tmp_path / "store").ensemble
    np.testing.assert_allclose(ens[0][:, 1], np.sin(0.1 * NOISE[:, 1]), atol=1e-6)


def test_rejects_angles_in_two_units(write_values):
    with pytest.raises(dm.DistmarkovError, match=r"period 360 in .*b\..*6\.28319"):
        dm.plan_ingest([write_values(ANGLE, "a"), write_values(np.degrees(ANGLE), "b")])


def test_torsion_name_is_periodic_only_beside_an_angle(tmp_path):
    path = write_table(tmp_path / "a.dat", "phi:2 psi:2 d", np.degrees(ANGLE), 10 * NOISE - 60)
    assert list(plan_ensemble(path).sites) == ["phi:2", "phi:2", "psi:2", "psi:2", "d"]
    assert plan_ensemble(write_table(path, "phi psi", 0.5 * NOISE)).n_columns == 2


@pytest.mark.parametrize("row_count", [10, 40, 100, 1000])
def test_ordinary_features_are_unchanged(write_values, row_count):
    rng, shape = np.random.default_rng(row_count), (row_count, 40)
    relaxation = 1 - np.exp(-np.arange(row_count) / 30) + 1e-3 * rng.normal(size=row_count)
    values = np.c_[
        np.clip(rng.normal(size=shape), -np.pi, np.pi),
        rng.uniform(-np.pi, np.pi, shape),
        np.clip(rng.normal(180, 60, shape), 0, 360),
        rng.choice([-2.9, 2.9], shape) + 0.03 * rng.normal(size=shape),
        2.5 * (-1) ** (np.arange(row_count)[:, None] // 10) + 0.2 * rng.normal(size=shape),
        rng.choice([0, 360], row_count),
        relaxation,
    ]
    assert np.array_equal(plan_ensemble(write_values(values))[0], values.astype(np.float32))


@pytest.mark.parametrize("values", [np.c_[FRAMES % 10, FRAMES // 40], np.c_[FRAMES, 2 * FRAMES], FRAMES % 361])
def test_state_labels_are_unchanged(write_values, values):
    assert np.array_equal(plan_ensemble(write_values(values))[0], values)


def test_increasing_columns_are_excluded_and_named(write_values):
    ens = plan_ensemble(write_values(np.c_[FRAMES, 10.0 * FRAMES, NOISE, np.cumsum(np.abs(NOISE[:, 0]))]))
    assert np.array_equal(ens[0], NOISE.astype(np.float32))
    assert "index 0, index 1, index 4" in get_messages(ens, "notes")


def test_gap_in_time_column_splits_the_trajectory(write_values):
    states = 10**9 + FRAMES // 7 % 3
    ens = plan_ensemble(write_values(np.c_[FRAMES + 5 * (FRAMES >= 150), states]))
    assert [rows.tolist() for rows in ens] == [states[:150].tolist(), states[150:].tolist()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"time_column": False, "periodic_columns": []}, np.c_[FRAMES, ANGLE, NOISE[:, 1]]),
        ({"time_column": 0, "periodic_columns": []}, np.c_[ANGLE, NOISE[:, 1]]),
        ({"columns": [2, 0]}, np.c_[NOISE[:, 1], FRAMES]),
        ({"periodic_columns": {2: 4}}, np.c_[ANGLE, np.cos(NOISE[:, 1] * np.pi / 2), np.sin(NOISE[:, 1] * np.pi / 2)]),
        ({"columns": ["2"], "periodic_columns": [2]}, np.c_[np.cos(NOISE[:, 1]), np.sin(NOISE[:, 1])]),
    ],
)
def test_changed_option_decodes_again(write_values, tmp_path, options, expected):
    path, store = write_values(np.c_[FRAMES, ANGLE, NOISE[:, 1]]), tmp_path / "store"
    assert dm.ingest(path, store).provenance.sources.array_options == [None, None]
    result = dm.sync_store(path, store, **options)
    assert result.frames_decoded == ROW_COUNT
    np.testing.assert_allclose(result.ensemble[0], expected, atol=1e-6)
    assert not dm.sync_store(path, store, **options).changed


def test_time_column_false_differs_from_index_zero(write_values, tmp_path):
    path = write_values(np.c_[FRAMES, NOISE])
    widths = [dm.sync_store(path, tmp_path / "store", time_column=value).ensemble.n_columns for value in (0, False)]
    assert widths == [2, 3]


def test_options_select_columns_by_name(tmp_path):
    paths = [
        write_table(tmp_path / "a.dat", "clock_ns a b", 2 * FRAMES[:5], NOISE[:5]),
        write_table(tmp_path / "b.dat", "b a clock_ns", NOISE[5:10, ::-1], 2 * FRAMES[:5]),
    ]
    ens = plan_ensemble(paths, time_column="clock_ns", columns=["a", "b"])
    assert ens.dt.to("ns") == 2
    assert np.array_equal(np.vstack(list(ens)), NOISE[:10].astype(np.float32))


def test_options_apply_to_array_objects():
    ens = plan_ensemble([np.c_[FRAMES, np.degrees(ANGLE)]], columns=[1], periodic_columns=[1])
    np.testing.assert_allclose(ens[0], np.c_[np.cos(ANGLE), np.sin(ANGLE)], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": "yes"}, "header is 'yes'"),
        ({"columns": []}, "columns is .*expected distinct"),
        ({"columns": ["x"]}, "columns has 'x'; expected an index from 0 to 1"),
        ({"time_column": -1}, "time_column has -1"),
        ({"periodic_columns": {0: 0}}, "expected positive periods"),
        ({"periodic_columns": [0], "columns": [1]}, "not a feature"),
        ({"periodic_columns": [0], "kind": "states"}, "applies to features"),
    ],
)
def test_rejects_invalid_column_option(write_values, options, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.plan_ingest(write_values(NOISE), **options)


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        *(("COLVAR", f"#! FIELDS time d {field}") for field in ("r.force2", "r.work", "opes.rct", "r.d_work")),
        *(("a.colvars.traj", f"# step d {field}") for field in ("E_harmonic1", "x0_d", "W_smd", "fa_d")),
        *(("a.dat", f"time d {field}") for field in ("bias", "restraint_center", "logweight", "weight")),
        ("A.COLVARS.TRAJ.BAK", "# step d E_wall"),
        ("pullx.xvg", '@ s0 legend "d"\n@ s1 legend "1 ref"'),
    ],
)
def test_bias_column_is_excluded_and_warned_of_if_nonzero(tmp_path, name, header, scale):
    ens = plan_ensemble(write_table(tmp_path / name, header, 2 * FRAMES, NOISE * [1, scale]))
    assert (list(ens.columns), get_codes(ens)) == (["d"], ["biased_simulation"] * scale)


def test_energies_outside_colvars_are_features(tmp_path):
    ens = plan_ensemble(write_table(tmp_path / "a.dat", "# step E_pot E_kin", FRAMES, NOISE))
    assert (list(ens.columns), get_codes(ens)) == (["E_pot", "E_kin"], [])


def test_rejects_array_of_weights(tmp_path):
    np.savez(tmp_path / "a.npz", rmsd=NOISE[:, 0], weights=NOISE[:, 1])
    with pytest.raises(dm.DistmarkovError, match="its array 'weights' holds a bias or weights"):
        dm.plan_ingest(tmp_path / "a.npz")


def test_plumed_vector_is_periodic_despite_colour_codes(tmp_path):
    header = "\x1b[32m#! FIELDS\x1b[0m time t.1 t.2\n#! SET min_t -pi\n#! SET max_t pi"
    ens = plan_ensemble(write_table(tmp_path / "COLVAR", header, 2 * FRAMES[:3], NOISE[:3]))
    assert list(ens.columns) == ["cos(t.1)", "sin(t.1)", "cos(t.2)", "sin(t.2)"]


def test_colvar_is_split_at_a_time_reset_and_joined_at_a_restart(tmp_path):
    ranges = [range(50), range(40, 90), range(60)]
    rows = ("".join(f"{2 * frame} {NOISE[100 * i + frame, 0]}\n" for frame in ranges[i]) for i in range(3))
    (path := tmp_path / "COLVAR").write_text("".join(f"#! FIELDS time d\n{text}" for text in rows))
    assert plan_ensemble(path).lengths.tolist() == [90, 60]


def test_warns_of_columns_matched_by_position(write_values, tmp_path):
    ens = plan_ensemble([write_table(tmp_path / "named.dat", "a b", 2 * NOISE), write_values(NOISE)])
    assert get_codes(ens) == ["source_files"]
    assert "matched by position" in get_messages(ens)


def test_warns_of_files_with_and_without_time_stamps(tmp_path):
    paths = [
        write_table(tmp_path / "a.dat", "time_ps d", 2 * FRAMES, NOISE[:, 0]),
        write_table(tmp_path / "b.dat", "d", NOISE[:, 1]),
    ]
    assert [get_codes(plan_ensemble(paths, dt=dt)) for dt in (None, "2 ps")] == [["suspect_time_stamps"], []]


@pytest.mark.parametrize("interval", [5000, 50000])
def test_warns_of_dcd_headers_with_different_intervals(tmp_path, interval):
    paths = [write_trajectory(tmp_path / "a.dcd", range(5)), write_trajectory(tmp_path / "b.dcd", range(9, 14))]
    for path, step_count in zip(paths, (5000, interval), strict=True):
        content = path.read_bytes()
        path.write_bytes(content[:16] + struct.pack("<i", step_count) + content[20:])
    assert get_codes(plan_coordinates(paths, dt="10 ps")) == ["suspect_time_stamps"] * (interval != 5000)
