"""Device selection and process-level performance settings."""

import ctypes
import os
import platform
import sys
import warnings
from contextlib import suppress
from typing import Literal

import torch

from truejepa.errors import ConfigError

Accelerator = Literal["auto", "cpu", "cuda", "gpu"]
Precision = Literal["bf16-mixed", "32-true"]

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(accelerator: Accelerator) -> torch.device:
    """CUDA or the CPU. Apple's MPS is not used, since metrics need float64."""
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("PyTorch finds no CUDA device. Set trainer.accelerator=cpu.")
    return torch.device("cuda")


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"


def configure_cuda_kernels() -> None:
    """Float32 without TF32, so that scores match a CPU's, and convolutions that repeat bit for bit."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")


def configure_malloc() -> None:
    """Stop glibc from returning activations to the system after each step, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def set_batch_scheduling() -> None:
    """On Linux, use SCHED_BATCH, so that this process's later threads do not preempt others on wake-up.

    CPU ranks leave no core idle. Gloo's listener would wake on each message, preempt the thread whose lock it
    needs, and spin for the rest of its time slice.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Some sandboxes refuse it, and the run is then only slower.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
