"""The formats that the optional MDAnalysis parses."""

import sys
from importlib.util import find_spec
from itertools import batched

import mdtraj
import numpy as np
import pytest
from numpy.testing import assert_allclose

import distmarkov as dm
from distmarkov.features.system import load_system
from tests.sources.factories import (
    N_ATOMS,
    get_codes,
    get_frame_ids,
    list_range,
    make_coordinates,
    make_topology,
    plan_coordinates,
    truncate_file,
)

requires_mdanalysis = pytest.mark.skipif(not find_spec("MDAnalysis"), reason="MDAnalysis is not installed")
TRICLINIC_BOX = np.array([[5, 0, 0], [1, 6, 0], [-2, 1.5, 7]])


def make_structure(frame_ids, angles=(90, 90, 90)):
    xyz = make_coordinates(frame_ids)
    return mdtraj.Trajectory(
        xyz, make_topology(), None, np.tile([5, 6, 7], (len(xyz), 1)), np.tile(angles, (len(xyz), 1))
    )


def write_dump(path, frame_ids):
    """Write a LAMMPS dump in `TRICLINIC_BOX`, with the atoms in reverse order."""
    lines = []
    for frame_id, xyz in zip(frame_ids, 10 * make_coordinates(frame_ids), strict=True):
        lines += ["ITEM: TIMESTEP", 500 * frame_id, "ITEM: NUMBER OF ATOMS", N_ATOMS]
        lines += ["ITEM: BOX BOUNDS xy xz yz pp pp pp", "-20 60 10", "0 75 -20", "0 70 15", "ITEM: ATOMS id type x y z"]
        lines += [f"{index + 1} 1 {x:.4f} {y:.4f} {z:.4f}" for index, (x, y, z) in enumerate(xyz)][::-1]
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_mdcrd(path, xyz):
    """Write Amber's text format, with box lengths of 5, 6 and 7 nm."""
    rows = [row for frame in 10 * xyz for row in (*batched(frame.ravel(), 10, strict=False), (50, 60, 70))]
    path.write_text("title\n" + "".join("".join(f"{value:8.3f}" for value in row) + "\n" for row in rows))


def assert_frames_equal(ens, frame_ids, box):
    assert_allclose(ens[0][:, :-9].reshape(-1, N_ATOMS, 3), make_coordinates(frame_ids), atol=1e-4)
    assert_allclose(ens[0][-1, -9:].reshape(3, 3), box, atol=1e-4)


@requires_mdanalysis
def test_reads_lammps_dump_and_splits_at_missing_steps(tmp_path):
    ens = plan_coordinates(write_dump(tmp_path / "dump.out", [0, 1, 2, 3, 7, 8]))
    assert (get_frame_ids(ens), ens.dt) == ([list_range(4), [7, 8]], None)
    assert_frames_equal(ens, range(4), TRICLINIC_BOX)


@requires_mdanalysis
@pytest.mark.parametrize("removed_bytes", [3, 100])
@pytest.mark.parametrize("suffix", ["lammpstrj", "mdcrd"])
def test_ignores_incomplete_last_text_frame(tmp_path, suffix, removed_bytes):
    path = tmp_path / f"a.{suffix}"
    write_mdcrd(path, make_coordinates(range(4))) if suffix == "mdcrd" else write_dump(path, range(4))
    truncate_file(path, removed_bytes)
    ens = dm.plan_ingest(path, make_structure([0]), "coordinates").ensemble
    assert (get_frame_ids(ens), get_codes(ens)) == ([list_range(3)], ["incomplete_file"])


@requires_mdanalysis
def test_decodes_only_new_frames_of_grown_dump(tmp_path):
    for n_frames, expected in ((3, 3), (5, 2)):
        path = write_dump(tmp_path / "a.lammpstrj", range(n_frames))
        assert dm.sync_store(path, tmp_path / "store", make_topology(), "coordinates").frames_decoded == expected


@requires_mdanalysis
def test_takes_mdcrd_box_angles_from_current_topology(tmp_path):
    write_mdcrd(tmp_path / "a.mdcrd", make_coordinates(range(5)))
    for name, angles in (("a.pdb", [90] * 3), ("b.pdb", [60, 60, 90])):
        (structure := make_structure([0], angles)).save(tmp_path / name)
        ens = dm.sync_store(tmp_path / "a.mdcrd", tmp_path / "store", tmp_path / name, "coordinates", stride=2).ensemble
        assert_frames_equal(ens, [0, 2, 4], structure.unitcell_vectors[0])


@requires_mdanalysis
def test_takes_octahedron_angles_from_prmtop(tmp_path, data_directory):
    text = (data_directory / "formats/alanine-dipeptide-explicit.prmtop").read_text()
    head, flag, tail = text.partition("%FLAG BOX_DIMENSIONS")
    (topology := tmp_path / "a.prmtop").write_text(head + flag + tail.replace("9.00000000E+01", "1.09471219E+02", 1))
    write_mdcrd(
        tmp_path / "a.crd", mdtraj.load(data_directory / "formats/alanine-dipeptide-explicit.dcd", top=topology).xyz[:2]
    )
    a, b, c = dm.plan_ingest(tmp_path / "a.crd", topology, "coordinates").ensemble[0][0, -9:].reshape(3, 3)
    cosines = [u @ v / np.linalg.norm(u) / np.linalg.norm(v) for u, v in ((a, b), (b, c), (a, c))]
    assert_allclose(cosines, -1 / 3, atol=1e-5)


@requires_mdanalysis
@pytest.mark.parametrize(
    ("topology", "message"),
    [(None, "needs a topology"), (make_topology(), "box angles"), (make_topology(9), "9 atoms")],
)
def test_rejects_mdcrd_that_topology_does_not_describe(tmp_path, topology, message):
    write_mdcrd(tmp_path / "a.mdcrd", make_coordinates(range(5)))
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.plan_ingest(tmp_path / "a.mdcrd", topology, "coordinates")


@requires_mdanalysis
@pytest.mark.parametrize("name", ["a.h5md", "a.h5"])
def test_reads_h5md(tmp_path, name):
    with pytest.importorskip("h5py").File(tmp_path / name, "w") as file:
        file.create_group("h5md")
        group = file.create_group("particles/trajectory")
        for key, values in (("position", make_coordinates(range(4))), ("box/edges", [TRICLINIC_BOX] * 4)):
            group[f"{key}/value"], group[f"{key}/step"], group[f"{key}/time"] = values, range(4), 0.5 * np.arange(4)
            group[f"{key}/value"].attrs["unit"], group[f"{key}/time"].attrs["unit"] = "nm", "ns"
        group["box"].attrs["dimension"] = 3
    ens = plan_coordinates(tmp_path / name)
    assert str(ens.dt) == "500 ps"
    assert_frames_equal(ens, range(4), TRICLINIC_BOX)


@requires_mdanalysis
def test_reads_lammps_data_topology(tmp_path):
    (tmp_path / "a.data").write_text(
        "title\n\n3 atoms\n1 bonds\n2 atom types\n1 bond types\n\n0 50 xlo xhi\n0 60 ylo yhi\n0 70 zlo zhi\n\n"
        "Masses\n\n1 14.007\n2 1.008\n\nAtoms # full\n\n1 1 1 0 1 2 3\n2 1 2 0 2 2 3\n3 2 1 0 9 2 3\n\n"
        "Bonds\n\n1 1 1 2\n"
    )
    system = load_system(tmp_path / "a.data", "all")
    assert [(atom.element.symbol, atom.residue.resSeq) for atom in system.topology.atoms] == [
        ("N", 1),
        ("H", 1),
        ("N", 2),
    ]
    assert [(first.index, second.index) for first, second in system.topology.bonds] == [(0, 1)]
    assert_allclose([system.xyz[2], np.diag(system.box)], [[0.9, 0.2, 0.3], [5, 6, 7]], atol=1e-6)


@requires_mdanalysis
def test_standardizes_names_of_pqr_topology(tmp_path):
    lines = (f"ATOM {n} {name} HIE A 7 {1.4 * n} 0.0 0.0 0.1 1.5\n" for n, name in enumerate(["HN", "N", "CA", "C"], 1))
    (tmp_path / "a.pqr").write_text("".join(lines))
    atoms = load_system(tmp_path / "a.pqr", "all").topology.atoms
    assert [f"{atom} {atom.element.symbol}" for atom in atoms] == ["HIS7-H H", "HIS7-N N", "HIS7-CA C", "HIS7-C C"]


@requires_mdanalysis
def test_starts_chain_at_each_polymer_of_a_molecule_block(tmp_path, monkeypatch):
    import MDAnalysis

    universe = MDAnalysis.Universe.empty(6, 6, 2, atom_resindex=range(6), residue_segindex=[0, 0, 0, 0, 1, 1])
    attributes = {"names": ["CA"] * 4 + ["MW"] * 2, "resnames": ["ALA"] * 4 + ["SOL"] * 2, "resids": range(1, 7)}
    for name, values in (attributes | {"molnums": [0, 0, 1, 1, 2, 3], "masses": [12] * 4 + [0] * 2}).items():
        universe.add_TopologyAttr(name, list(values))
    monkeypatch.setattr(MDAnalysis, "Universe", lambda *_, **__: universe)  # only GROMACS can write a tpr file
    (tmp_path / "topol.tpr").touch()
    atoms = load_system(tmp_path / "topol.tpr", "all").topology.atoms
    actual = [(atom.residue.chain.index, atom.residue.name, atom.element.symbol) for atom in atoms]
    assert actual == [(0, "ALA", "C")] * 2 + [(1, "ALA", "C")] * 2 + [(2, "HOH", "VS")] * 2


def test_names_extra_if_mdanalysis_is_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "MDAnalysis", None)
    (tmp_path / "topol.tpr").write_bytes(b"tpr")
    with pytest.raises(dm.DistmarkovError, match=r"topol\.tpr requires MDAnalysis.*distmarkov\[mdanalysis\]"):
        load_system(tmp_path / "topol.tpr")
    with pytest.raises(dm.DistmarkovError, match=r"a\.lammpstrj requires MDAnalysis.*distmarkov\[mdanalysis\]"):
        plan_coordinates(write_dump(tmp_path / "a.lammpstrj", range(2)), skip_bad=True)
