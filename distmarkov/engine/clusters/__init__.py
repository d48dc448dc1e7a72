"""Clusters: local cores, an existing scheduler, a batch queue or Kubernetes."""

from distmarkov.engine.clusters.connection import configure_planning, connect
from distmarkov.engine.clusters.settings import ClusterSettings

__all__ = ["ClusterSettings", "configure_planning", "connect"]
