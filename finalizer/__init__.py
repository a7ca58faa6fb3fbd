"""Constant-fold and rewrite a SavedModel, export it, and prove the served answers right.

The names in `__all__` are the public API. Every module below this one is internal, and may change.
"""

import lazy_loader

__version__ = "0.1.0"

# Each name in __init__.pyi is imported on first use, because most of them load TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
