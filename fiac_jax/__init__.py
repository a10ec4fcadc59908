"""Train, compare and audit actor-critic agents in JAX."""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each loads on first use, so importing is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
