"""The execution of passes over frames. No other package builds Dask graphs for them."""
