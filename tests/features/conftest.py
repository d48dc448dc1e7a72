"""Fixtures: real molecules, and functions that wrap and featurize them."""

import mdtraj
import numpy as np
import pytest

from distmarkov.features import load_system, make_featurizer


@pytest.fixture(scope="session")
def featurize():
    """Return a function that featurizes an mdtraj trajectory. The default topology is its first frame."""

    def featurize_trajectory(features, traj, topology=None, selection=None, **options):
        system = load_system(traj[0] if topology is None else topology, selection)
        xyz, boxes = traj.xyz[:, system.atoms], traj.unitcell_vectors
        featurizer = make_featurizer(features, system, xyz[0], None if boxes is None else boxes[0], **options)
        return featurizer(xyz, boxes), featurizer

    return featurize_trajectory


@pytest.fixture(scope="session")
def wrap_atoms():
    """Return a function that shifts a trajectory and wraps each atom into the box, which breaks molecules."""

    def wrap_trajectory(traj, box, shift=0.0):
        fractional = (traj.xyz + shift) @ np.linalg.inv(box)
        broken = mdtraj.Trajectory((fractional - np.floor(fractional)) @ box, traj.topology)
        broken.unitcell_vectors = np.tile(box, (len(traj), 1, 1))
        return broken

    return wrap_trajectory


@pytest.fixture(scope="session")
def lysozyme(data_directory):
    """Load a lysozyme trajectory that GROMACS made whole."""
    return mdtraj.load(data_directory / "periodic/1am7_corrected.xtc", top=data_directory / "periodic/1am7_protein.pdb")


@pytest.fixture(scope="session")
def peptide(data_directory):
    return mdtraj.load(
        data_directory / "pentapeptide/job1-protein.xtc",
        top=data_directory / "pentapeptide/init-ww-penta.pdb",
        stride=40,
    )


@pytest.fixture(scope="session")
def three_chain_complex(data_directory):
    stem = data_directory / "three-chains/WT.pcca2.r_00000.prot"
    return mdtraj.load(f"{stem}.xtc", top=f"{stem}.pdb")


@pytest.fixture(scope="session")
def bpti(data_directory):
    return mdtraj.load(data_directory / "formats/bpti.pdb")
