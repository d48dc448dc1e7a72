"""Assignment of atoms to sites, and joint sites for columns that depend on two sites."""

from collections.abc import Iterable, Mapping, Sequence

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_value, require_choice
from distmarkov.features.system import System

type Sites = str | Mapping[str, str]

_JOINT_SEPARATOR = " -- "


def require_groups(option: str, groups: object) -> dict[str, str]:
    """Validate that `groups`, the value of `option`, maps names to atom selections, and return it as a dict."""
    mapping = dict(groups) if isinstance(groups, Mapping) else {}
    if not mapping or not all(isinstance(text, str) for item in mapping.items() for text in item):
        raise DistmarkovError(
            f"{option} is {format_value(groups)}; expected one or more names with their selections, all strings, "
            "such as {'lid': 'resSeq 122 to 159'}."
        )
    for name in mapping:
        if not name.strip() or _JOINT_SEPARATOR in name:
            raise DistmarkovError(f"The name {name!r} in {option} must not be blank or contain {_JOINT_SEPARATOR!r}.")
    return mapping


def assign_atom_sites(system: System, sites: Sites) -> list[str]:
    """Return the site of each selected atom. An atom that is in no named selection has its residue as its site."""
    by_chain = isinstance(sites, str) and require_choice("sites", sites, ("residues", "chains")) == "chains"
    named_sites: dict[int, str] = {}
    for name, selection in ({} if isinstance(sites, str) else require_groups("sites", sites)).items():
        for atom in system.select_atoms(selection).tolist():
            if named_sites.setdefault(atom, name) != name:
                raise DistmarkovError(
                    f"The sites {named_sites[atom]!r} and {name!r} both contain {system.topology.atom(atom)}; "
                    "expected disjoint selections. Narrow one of them."
                )
    residue_sites = system.chains if by_chain else system.labels
    return [named_sites.get(i, residue_sites[atom.residue.index]) for i, atom in enumerate(system.topology.atoms)]


def compute_site_atom_ranges(atom_sites: Sequence[str], extra_sites: Mapping[str, Array]) -> dict[str, list[list[int]]]:
    """Return the [start, stop] atom ranges of each site, from each atom's site and the atoms of `extra_sites`.

    >>> compute_site_atom_ranges("AABA", {})
    {'A': [[0, 2], [3, 4]], 'B': [[2, 3]]}
    """
    site_ranges: dict[str, list[list[int]]] = {}
    extra_atoms = [(atom, site) for site, atoms in extra_sites.items() for atom in atoms.tolist()]
    for atom, site in [*enumerate(atom_sites), *extra_atoms]:
        ranges = site_ranges.setdefault(site, [])
        if ranges and ranges[-1][1] == atom:
            ranges[-1][1] += 1
        else:
            ranges.append([atom, atom + 1])
    return site_ranges


def join_sites(first: str, second: str) -> str:
    """Return the site of a column that depends on two sites: their joint site, unless they are equal.

    Assigning the column to either site would attribute the other's motion to it, and create a spurious coupling.

    >>> join_sites("A", "A"), join_sites("A", "B")
    ('A', 'A -- B')
    """
    return first if first == second else f"{first}{_JOINT_SEPARATOR}{second}"


def get_site_members(site: object) -> list[str]:
    """Split a joint site into its two member sites.

    Parameters
    ----------
    site : object
        A site label, which is converted to a string.

    Returns
    -------
    list of str
        The two members of a joint site, or else the label alone.

    Examples
    --------
    >>> get_site_members("A:LEU3 -- A:GLY9")
    ['A:LEU3', 'A:GLY9']
    """
    return str(site).split(_JOINT_SEPARATOR)


def separable_sites[S](sites: Iterable[S]) -> list[S]:
    """Select the sites to partition into independent subsystems.

    A joint site moves with both of its members, so it would couple two sites that are independent.

    Parameters
    ----------
    sites : iterable of site labels
        The site of each column, such as ``Ensemble.sites``.

    Returns
    -------
    list of site labels
        The distinct sites in order, without joint sites. If fewer than two would remain, all distinct sites.

    Examples
    --------
    >>> separable_sites(["A", "A", "A -- B", "B"])
    ['A', 'B']
    """
    distinct_sites = list(dict.fromkeys(sites))
    single_sites = [site for site in distinct_sites if len(get_site_members(site)) == 1]
    return single_sites if len(single_sites) > 1 else distinct_sites
