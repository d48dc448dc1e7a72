"""A synthetic protein with exactly known kinetics: three independent switches in a polyalanine chain.

It is built from torsions with ideal bond lengths and angles, without a force field or steric exclusion.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError, require_count

if TYPE_CHECKING:
    import mdtraj

# One code per residue: H (helix), E (strand), P (polyproline), or the digit of a switch between helix and strand.
_CONFORMATIONS = "HHHH1111PPHHHH2222PPHHHH3333PPHH"
_PHI_PSI = {"H": (-63.0, -43.0), "E": (-120.0, 130.0), "P": (-75.0, 145.0)}
_NOISE_DEGREES = 8.0  # the standard deviation of the independent noise on each torsion

_TIMESCALES_PS = (7000.0, 2400.0, 800.0)
_STRAND_FRACTIONS = (0.5, 0.4, 0.6)  # the fraction of time that each switch spends as a strand
_DT = Duration(100.0, "ps")
_N_RUNS, _N_FRAMES = 8, 7500  # the slowest switch flips about 430 times, which fixes its timescale to 5%
_BOX_LENGTH_NM = 14.0

_ATOM_NAMES = ("N", "CA", "C", "O", "CB")
# The length (nm) of the bond to each atom, and its angle (degrees) with the preceding bond.
_GEOMETRY = {"N": (0.133, 116.2), "CA": (0.146, 121.7), "C": (0.152, 111.2), "O": (0.123, 120.5), "CB": (0.153, 110.1)}
_CB_TORSION = 122.6  # N-C-CA-CB in an L-amino acid


@dataclass(frozen=True)
class DemoProtein:
    """Describe the files of the synthetic protein and its exact kinetics.

    Attributes
    ----------
    topology : Path
        The PDB file.
    trajectories : list of Path
        An XTC file for each independent run.
    subsystems : list of list of str
        The sites of each switch, slowest first. All other residues have only uncorrelated noise.
    timescales : list of float
        The exact relaxation time of each switch, in ps.
    dt : Duration
        The time between frames.
    """

    topology: Path
    trajectories: list[Path]
    subsystems: list[list[str]]
    timescales: list[float]
    dt: Duration


def _sample_switch(timescale: float, strand_fraction: float, n_frames: int, rng: np.random.Generator) -> Array:
    """Sample a two-state chain at equilibrium, in which each step either retains or resamples the state.

    Retaining has the probability exp(-dt / timescale), which is therefore the chain's second eigenvalue.
    """
    is_resampled = rng.random(n_frames) >= np.exp(-_DT.to("ps") / timescale)
    return np.asarray((rng.random(n_frames + 1) < strand_fraction)[np.cumsum(is_resampled)])


def _sample_torsions(n_frames: int, rng: np.random.Generator) -> Array:
    """Sample phi and psi in degrees, of shape (n_residues, 2, n_frames)."""
    means = {code: np.array(angles)[:, None] for code, angles in _PHI_PSI.items()}
    for switch, (timescale, strand_fraction) in enumerate(zip(_TIMESCALES_PS, _STRAND_FRACTIONS, strict=True), 1):
        means[str(switch)] = np.where(_sample_switch(timescale, strand_fraction, n_frames, rng), means["E"], means["H"])
    noise = _NOISE_DEGREES * rng.standard_normal((len(_CONFORMATIONS), 2, n_frames), np.float32)
    return np.array([means[code] + jitter for code, jitter in zip(_CONFORMATIONS, noise, strict=True)], np.float32)


def _position_atom(name: str, a: Array, b: Array, c: Array, torsion: Array | float) -> Array:
    """Compute the position of the atom that is bonded to `c` with the dihedral `torsion`. Points are (3, n_frames)."""
    length, angle = _GEOMETRY[name][0], float(np.radians(_GEOMETRY[name][1]))
    axis = (c - b) / np.linalg.norm(c - b, axis=0)
    normal = a - b - axis * np.sum((a - b) * axis, axis=0)
    normal /= np.linalg.norm(normal, axis=0)
    dihedral = np.radians(torsion, dtype=np.float32)
    radial = np.cos(dihedral) * normal + np.sin(dihedral) * np.cross(axis, normal, axis=0)
    return np.asarray(c + length * (float(np.sin(angle)) * radial - float(np.cos(angle)) * axis))


def _build_coordinates(torsions: Array) -> Array:
    """Build the chain from `torsions`, centred in the box, of shape (n_frames, n_atoms, 3) in nm."""
    initial_atoms = np.array([[0, 0.1, 0], [0, 0, 0], [_GEOMETRY["CA"][0], 0, 0]], np.float32)
    c, n, ca = np.repeat(initial_atoms[:, :, None], torsions.shape[2], axis=2)
    atoms = []
    for phi, psi in torsions:
        c = _position_atom("C", c, n, ca, phi)
        atoms += [n, ca, c, _position_atom("O", n, ca, c, psi + 180), _position_atom("CB", n, c, ca, _CB_TORSION)]
        n = _position_atom("N", n, ca, c, psi)
        ca = _position_atom("CA", ca, c, n, 180.0)
    xyz = np.array(atoms)
    return np.ascontiguousarray((xyz + (_BOX_LENGTH_NM / 2 - xyz.mean(axis=0))).transpose(2, 0, 1))


def _build_topology() -> mdtraj.Topology:
    import mdtraj

    topology = mdtraj.Topology()
    chain = topology.add_chain("A")
    for residue_id in range(1, len(_CONFORMATIONS) + 1):
        residue = topology.add_residue("ALA", chain, residue_id)
        for name in _ATOM_NAMES:
            topology.add_atom(name, mdtraj.element.get_by_symbol(name[0]), residue)
    return topology


def write_demo_protein(directory: str | PathLike[str], seed: int = 0) -> DemoProtein:
    """Write the synthetic protein as ``protein.pdb`` and ``run_1.xtc`` to ``run_8.xtc``, 6 µs in total.

    Parameters
    ----------
    directory : str or path-like
        The output directory. Existing files with these names are replaced.
    seed : int, default 0
        The random seed.

    Returns
    -------
    DemoProtein
        The paths of the files, and the exact kinetics.

    Raises
    ------
    DistmarkovError
        If `directory` cannot be written.
    """
    import mdtraj
    from mdtraj.formats import XTCTrajectoryFile

    rng, directory = np.random.default_rng(require_count("seed", seed, 0)), Path(directory)
    demo = DemoProtein(
        topology=directory / "protein.pdb",
        trajectories=[directory / f"run_{run}.xtc" for run in range(1, _N_RUNS + 1)],
        subsystems=[
            [f"A:ALA{residue}" for residue, code in enumerate(_CONFORMATIONS, 1) if code == str(switch)]
            for switch in range(1, len(_TIMESCALES_PS) + 1)
        ],
        timescales=list(_TIMESCALES_PS),
        dt=_DT,
    )
    mean_torsions = np.array([_PHI_PSI.get(code, _PHI_PSI["H"]) for code in _CONFORMATIONS], np.float32)[:, :, None]
    structure = mdtraj.Trajectory(_build_coordinates(mean_torsions), _build_topology())
    structure.unitcell_vectors = _BOX_LENGTH_NM * np.eye(3, dtype=np.float32)[None]
    times = np.arange(_N_FRAMES, dtype=np.float32) * _DT.to("ps")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        structure.save_pdb(str(demo.topology))
        for path in demo.trajectories:
            with XTCTrajectoryFile(str(path), "w") as file:
                boxes = np.repeat(structure.unitcell_vectors, _N_FRAMES, axis=0)
                file.write(_build_coordinates(_sample_torsions(_N_FRAMES, rng)), time=times, box=boxes)
    except OSError as error:
        raise DistmarkovError(f"directory={directory} could not be written ({error}). Use another.") from error
    return demo
