"""Export of a structure coloured by subsystem: a PDB file, a PyMOL script and a CSV table."""

from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from urllib.parse import quote

import numpy as np

from distmarkov.arrays import Array
from distmarkov.csv_text import write_csv
from distmarkov.diagnostics import warn
from distmarkov.ensemble.ensemble import Ensemble, Site, require_ensemble
from distmarkov.errors import DistmarkovError, format_items, format_value
from distmarkov.features.sites import compute_site_atom_ranges, get_site_members
from distmarkov.palette import COLORS, MUTED_COLOR
from distmarkov.structures.coordinates import load_reference_system
from distmarkov.structures.export import require_replaceable, stage_files, write_pdb

_FAST_INDEX, _UNASSIGNED_INDEX = -1, -2


def _assign_atoms(atom_ranges: Mapping[str, list[list[int]]], groups: Mapping[int, list[Site]], n_atoms: int) -> Array:
    """Return the group index of each atom.

    A single site takes precedence over joint sites, and a subsystem over the fast sites. An atom that is only in
    joint sites goes to the subsystem that has most of them.
    """
    votes: Counter[tuple[bool, bool, str, int]] = Counter()
    for index, sites in groups.items():
        for members in map(get_site_members, sites):
            votes.update((len(members) == 1, index != _FAST_INDEX, name, index) for name in members)
    group_indices = np.full(n_atoms, _UNASSIGNED_INDEX)
    for _, _, name, index in sorted(votes, key=lambda vote: (*vote[:2], votes[vote], -vote[3])):  # by rising precedence
        for start, stop in atom_ranges.get(name, ()):
            group_indices[start:stop] = index
    return group_indices


def _format_pymol_comment(text: str) -> str:
    # PyMOL ends a command at a semicolon even in a comment, and joins the next line after a backslash.
    return "# " + quote(text, safe=" :,<>=+()", errors="backslashreplace")


def _format_pymol_script(groups: Mapping[int, list[Site]], has_backbone: bool) -> str:
    """Format the script. Its commands select atoms by B-factor alone, so they contain no user-supplied text."""
    lines = [
        "# Run in this directory: pymol subsystems.pml",
        "# The B-factor is the subsystem index: -1 for fast sites, and -2 for the rest.",
        "load subsystems.pdb, subsystems",
        "hide everything, subsystems",
        "show cartoon, subsystems" if has_backbone else "show spheres, subsystems",
        "show sticks, subsystems and not polymer",
        "set cartoon_discrete_colors, 1, subsystems",
        "color white, subsystems",
    ]
    for index, sites in groups.items():
        name = "fast_sites" if index == _FAST_INDEX else f"subsystem_{index}"
        color = MUTED_COLOR if index == _FAST_INDEX else COLORS[index % len(COLORS)]
        lines += [
            _format_pymol_comment(f"{name}: {format_items(sites, 20)}")[:900],
            f"select {name}, subsystems and b > {index - 0.5} and b < {index + 0.5}",
            f"color 0x{color[1:]}, {name}",
        ]
    return "\n".join([*lines, "deselect", "orient subsystems", ""])


def _set_b_factors(pdb_path: Path, b_factors: Array) -> None:
    """Overwrite the B-factor column of a PDB file, since mdtraj rejects values above 99."""
    fields = (f"{b_factor:6.2f}"[:6] for b_factor in b_factors.tolist())
    lines = pdb_path.read_text(encoding="utf-8").splitlines(keepends=True)
    lines = [line[:60] + next(fields) + line[66:] if line.startswith("ATOM") else line for line in lines]
    pdb_path.write_text("".join(lines), encoding="utf-8")


def write_subsystems(
    ens: Ensemble, subsystems: Iterable[Iterable[Site]], directory: str | PathLike[str], fast_sites: Iterable[Site] = ()
) -> list[Path]:
    """Write the first frame with each atom's subsystem index as its B-factor, and a PyMOL script that colours it.

    Parameters
    ----------
    ens : Ensemble
        The features that were ingested from MD files.
    subsystems : iterable of iterable of str or int
        The sites of each subsystem. The files index the subsystems from 0.
    directory : str or path-like
        The output directory. An earlier export is replaced; no other file is.
    fast_sites : iterable of str or int, optional
        Sites without a slow process, which get -1 and are grey. Atoms of unlisted sites get -2 and are white.

    Returns
    -------
    list of Path
        The paths of ``subsystems.pdb``, ``subsystems.pml`` and ``subsystems.csv``.

    Raises
    ------
    DistmarkovError
        If `ens` has no structures, a site is unknown, or an output file cannot be written or replaced.
    """
    ens, directory = require_ensemble(ens), Path(directory)
    if not isinstance(subsystems, Iterable) or isinstance(subsystems, str):
        raise DistmarkovError(f"subsystems={format_value(subsystems)} must hold lists of sites.")
    groups: dict[int, list[Site]] = {}
    for index, sites in [*enumerate(subsystems), (_FAST_INDEX, fast_sites)]:
        site_list: list[Site] = [sites] if isinstance(sites, str | int) else [*sites]
        if site_list:
            groups[index] = site_list
    structure = load_reference_system(ens)
    if groups:
        ens.get_site_columns(site for sites in groups.values() for site in sites)  # raises for an unknown site
    # A store of coordinates records no "site_atoms": its sites are residues.
    atom_ranges = ens.provenance.feature_spec.get("site_atoms") or compute_site_atom_ranges(structure.sites, {})
    group_indices = _assign_atoms(atom_ranges, groups, len(structure.xyz))
    if empty_indices := sorted(set(groups) - {_FAST_INDEX} - set(group_indices.tolist())):
        message = f"Subsystems {format_items(empty_indices)} have no atoms assigned, so the structure omits them."
        warn("empty_selection", message, "See subsystems.csv for their sites.", subsystems=empty_indices)
    output_paths = [directory / f"subsystems.{suffix}" for suffix in ("pdb", "pml", "csv")]
    for path in output_paths:
        require_replaceable(path, output_paths[0])
    with stage_files(directory) as staging_directory:
        pdb_path, script_path, csv_path = (staging_directory / path.name for path in output_paths)
        remark = "THE B-FACTOR IS THE SUBSYSTEM: -1 FOR FAST SITES, -2 FOR THE REST"
        write_pdb(pdb_path, structure.system.topology, [structure.whole_xyz], [remark])
        _set_b_factors(pdb_path, group_indices)
        script_path.write_text(_format_pymol_script(groups, bool(structure.peptide_bonds)), encoding="ascii")
        write_csv(csv_path, ["subsystem", "site"], [(index, site) for index in groups for site in groups[index]])
    return output_paths
