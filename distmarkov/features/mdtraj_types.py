"""Aliases of mdtraj's types. They are evaluated lazily, so signatures can be inspected without importing mdtraj."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import mdtraj

type Atom = mdtraj.core.topology.Atom
type Residue = mdtraj.core.topology.Residue
type Topology = mdtraj.Topology
type Trajectory = mdtraj.Trajectory
