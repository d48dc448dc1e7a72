"""Fixtures and settings for the tests and for the examples in docstrings."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

HAS_H5PY = find_spec("h5py") is not None


@pytest.fixture(autouse=True)
def skip_hdf5_without_h5py(request, monkeypatch):
    """Skip a test when it reads an HDF5 file on a Python version for which h5py has no build."""
    if request.path.name != "test_optional_hdf5.py" and not HAS_H5PY:
        monkeypatch.setattr("distmarkov.features.hdf5.import_h5py", lambda path: pytest.importorskip("h5py"))


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of third-party MD data, which is not in the repository."""
    directory = Path(__file__).parent.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the third-party data in ../shared/data is absent")
    return directory


@pytest.fixture(scope="session")
def pentapeptide(data_directory):
    """Return the cosine and sine of the pentapeptide's backbone torsions, from MDTraj. Sites are residues 1 to 5."""
    import mdtraj
    import numpy as np

    import distmarkov as dm

    arrays = []
    for job_index in range(1, 13):
        path = data_directory / f"pentapeptide/job{job_index}-protein.xtc"
        trajectory = mdtraj.load(path, top=data_directory / "pentapeptide/init-ww-penta.pdb")
        angles = np.hstack(
            [compute(trajectory, periodic=False)[1] for compute in (mdtraj.compute_phi, mdtraj.compute_psi)]
        )
        arrays.append(np.hstack([np.cos(angles), np.sin(angles)]))
    return dm.from_arrays(arrays, dt="100 ps", sites=[2, 3, 4, 5, 1, 2, 3, 4] * 2)


@pytest.fixture(scope="module")
def cluster():
    """Start two worker processes on loopback. Enter ``Client(cluster)`` to run on them."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit="2 GB",
    ) as local_cluster:
        yield local_cluster
