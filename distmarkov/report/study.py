"""The names of `distmarkov.study` that `distmarkov.report` also exports."""

from distmarkov.study.parts import Landscape, Restart, Snapshot, Traces
from distmarkov.study.study import Study
from distmarkov.study.verdict import judge

__all__ = ["Landscape", "Restart", "Snapshot", "Study", "Traces", "judge"]
