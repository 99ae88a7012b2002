"""Imported by the fork server of a local sweep, so that its jobs start with their imports done."""

import os
from importlib import import_module

MODULES = "truejepa.cli.train", "truejepa.cli.eval", "matplotlib.backends.backend_agg"

# A process cannot use CUDA if it was forked after CUDA's initialization. With this variable, a library that
# calls torch.cuda.is_available() on import queries NVML, which initializes nothing.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
for module in MODULES:
    import_module(module)
