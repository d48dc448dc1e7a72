"""Maximum-likelihood transition matrices, their resamples and their intervals."""
