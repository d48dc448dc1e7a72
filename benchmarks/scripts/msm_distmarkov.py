"""XTC files to an MSM with distmarkov's API."""

import sys
import warnings
from tempfile import TemporaryDirectory

import distmarkov as dm
from distmarkov.diagnostics import InputWarning

warnings.simplefilter("ignore", InputWarning)  # the input files are copies by design

with TemporaryDirectory() as store:
    ens = dm.ingest(f"{sys.argv[1]}/*.xtc", store, sys.argv[2], "backbone_torsions")
    projected = dm.fit_tica(ens, 5, 4).transform(ens)
    states = dm.fit_kmeans(projected, 100).assign(projected)
    print(*dm.fit_msm(dm.count_transitions(states, 5)).timescales(3, "frames"))
