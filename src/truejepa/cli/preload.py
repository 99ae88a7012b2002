"""Imports Lightning with the garbage collector off, which saves a fifth of a command's start-up.

The collector would repeatedly traverse the objects of every imported module, and find nothing to free.
"""

import atexit
import gc
from importlib import import_module

gc.disable()
try:
    import_module("lightning")
    gc.freeze()
    # Frozen objects are never finalized, which Triton's nanobind module reports as leaks at exit.
    atexit.register(gc.unfreeze)
finally:
    gc.enable()
