"""Batched simulation of GPU-cluster schedulers. `__init__.pyi` lists the public API."""

import lazy_loader

# A name is imported on first use, so that the commands start without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
