"""The installed version, which is read from the package metadata on first use."""

from importlib.metadata import version

__version__ = version("distmarkov")
