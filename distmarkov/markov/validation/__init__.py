"""Bootstrap intervals, implied timescales, the Chapman-Kolmogorov test and cross-validation."""
