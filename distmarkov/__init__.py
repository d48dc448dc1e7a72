"""From molecular dynamics trajectories to validated Markov models, on Zarr and Dask.

The public names are listed in ``__init__.pyi`` and imported on first use, so that importing the
package is fast.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
