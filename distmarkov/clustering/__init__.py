"""Discretization of features into states, by k-means or a box grid."""

from distmarkov.clustering.grid import Grid, fit_grid
from distmarkov.clustering.kmeans import KMeans, fit_kmeans

__all__ = ["Grid", "KMeans", "fit_grid", "fit_kmeans"]
