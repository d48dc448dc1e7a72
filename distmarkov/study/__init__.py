"""The results of a whole study: parameter selection, the `Study`, its checks, its verdict and its summary."""
