"""What all results share: a summary, an xarray view, and storage without pickle."""
