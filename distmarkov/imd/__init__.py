"""Independent Markov decomposition: which sites move independently, and the product of their models."""

from distmarkov.imd import dependency, product
from distmarkov.imd.dependency import *  # noqa: F403
from distmarkov.imd.product import *  # noqa: F403

__all__: list[str] = []
__all__ += dependency.__all__
__all__ += product.__all__
