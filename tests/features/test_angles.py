"""Nucleic-acid torsions, named angles and inverse distances, compared with mdtraj."""

import mdtraj
import numpy as np
import pytest

from distmarkov import features
from distmarkov.errors import DistmarkovError
from tests.features.factories import DODECAHEDRON, build_trajectory

BACKBONE_ATOMS = ["P", "O5'", "C5'", "C4'", "C3'", "O3'"]
BASES = {"G": ["N9", "C4", "N1", "C2"], "DT": ["N1", "C2", "C4"], "PSU": ["C5", "C4", "N1", "C2"]}


def build_strand(bases, prime="'"):
    """Build a strand with random torsions, without the 5' phosphate."""
    rng, position, residues, xyz = np.random.default_rng(0), np.zeros(3), [], []

    def sample_bond():
        vector = rng.normal(size=3)
        return 0.15 * vector / np.linalg.norm(vector)

    for number, base in enumerate(bases, 1):
        atoms = {name: (position := position + sample_bond()) for name in BACKBONE_ATOMS[number == 1 :]}
        atoms["O4'"] = atoms["C4'"] + sample_bond()
        for previous, name in zip(["O4'", "C1'", *BASES[base]], ["C1'", *BASES[base]], strict=False):
            atoms[name] = atoms[previous] + sample_bond()
        residues.append(("A", base, number, " ".join(atoms).replace("'", prime)))
        xyz += atoms.values()
    return build_trajectory(residues, np.array([xyz]))


@pytest.mark.parametrize("prime", ["'", "*"])
def test_default_features_of_nucleic_acid_match_mdtraj(featurize, wrap_atoms, prime):
    bases = ["G", "DT", "PSU", "G"]
    strand = build_strand(bases)
    atoms = {(atom.residue.resSeq, atom.name): atom.index for atom in strand.top.atoms}
    backbone = [key for key in atoms if key[1] in BACKBONE_ATOMS]
    angle_names = dict(zip(BACKBONE_ATOMS, ["alpha", "beta", "gamma", "delta", "epsilon", "zeta"], strict=True))
    quartets = {f"{angle_names[name]} A:{n}": backbone[i : i + 4] for i, (n, name) in enumerate(backbone[1:-2])}
    for n, base in enumerate(bases, 1):
        quartets[f"chi A:{n}"] = [(n, name) for name in ("O4'", "C1'", *BASES[base][:2])]
    values, featurizer = featurize(None, wrap_atoms(build_strand(bases, prime), 3 * DODECAHEDRON))
    names = [column.removeprefix("cos ") for column in featurizer.columns[::2]]
    assert sorted(names) == sorted(quartets)
    expected = mdtraj.compute_dihedrals(strand, [[atoms[key] for key in quartets[name]] for name in names])
    np.testing.assert_allclose(values[:, ::2] + 1j * values[:, 1::2], np.exp(1j * expected), atol=1e-4)


def test_no_nucleic_torsion_spans_a_gap(featurize):
    strand = build_strand(["G", "G"])
    strand.xyz[:, strand.top.select("resSeq 2")] += 0.6
    _, featurizer = featurize(features.nucleic_torsions(angles=["alpha", "beta", "epsilon", "zeta"]), strand)
    assert featurizer.columns == ["cos beta A:2", "sin beta A:2"]


@pytest.mark.parametrize("selection", ["name CA", "resSeq 2 and name N CA CB CG"], ids=["distant", "bonded"])
def test_named_angles_of_wrapped_peptide_match_mdtraj(featurize, wrap_atoms, peptide, selection):
    indices = peptide.top.select(selection)[:4]
    atoms = [f"index {index}" for index in indices]
    spec = {"name": "angles", "atoms": {"twist": atoms, "hinge": atoms[:3]}}
    values, featurizer = featurize(spec, wrap_atoms(peptide, 3 * DODECAHEDRON), peptide[0])
    twist = mdtraj.compute_dihedrals(peptide, [indices], periodic=False)
    hinge = mdtraj.compute_angles(peptide, [indices[:3]], periodic=False)
    assert featurizer.columns == ["cos twist", "sin twist", "angle hinge"]
    np.testing.assert_allclose(values, np.hstack([np.cos(twist), np.sin(twist), hinge]), atol=1e-4)


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (None, "three or four selections"),
        ({"a": ["index 0", "index 1"]}, "three or four selections"),
        ({"a": ["index 0", "index 1", "name CA"]}, "matches 5 atoms"),
        ({"a": ["index 0", "index 1", "index 0"]}, "repeats an atom"),
    ],
)
def test_rejects_invalid_angle_atoms(featurize, peptide, atoms, message):
    with pytest.raises(DistmarkovError, match=message):
        featurize({"name": "angles", "atoms": atoms}, peptide)


def test_inverse_distances_match_mdtraj(featurize, peptide):
    values, featurizer = featurize("inverse_distances", peptide)
    np.testing.assert_allclose(values, 1 / mdtraj.compute_contacts(peptide, scheme="ca", periodic=False)[0], rtol=1e-5)
    assert featurizer.columns[0] == "inverse ca distance X:1 to X:4"
