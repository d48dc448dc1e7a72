"""Text tables of features or states: PLUMED COLVAR, GROMACS xvg, CSV, TSV, state files and plain columns."""

from distmarkov.sources.readers.tables.reader import MAX_BYTES, read_table
from distmarkov.sources.readers.tables.table import ParsedTable

__all__ = ["MAX_BYTES", "ParsedTable", "read_table"]
