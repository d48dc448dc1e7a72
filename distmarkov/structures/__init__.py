"""Structural analysis of states: representative frames, observables, and structures coloured by subsystem."""

from distmarkov.structures.coloring import write_subsystems
from distmarkov.structures.export import write_frames
from distmarkov.structures.frame_selection import central_frames, sample_frames
from distmarkov.structures.observables import CommittorProfile, StateMeans, mean_along_committor, mean_by_state
from distmarkov.structures.secondary_structure import dssp_along_committor

__all__ = [
    "CommittorProfile",
    "StateMeans",
    "central_frames",
    "dssp_along_committor",
    "mean_along_committor",
    "mean_by_state",
    "sample_frames",
    "write_frames",
    "write_subsystems",
]
