"""A GPU in host memory, on which the tests marked `gpu` run where there is no card.

It replaces the CUDA kernels in torch's dispatcher. All that lies above them is torch's real code:
tensors are of the device `cuda:0`, autograd and autocast treat them so, and any thread can use them.

It shows logic: tensors on the wrong device (`rules`), waits for the host, graphs that replay stale
values or read freed tensors (`graphs`), and a memory that runs out (`memory`).

It cannot show speed, a card's rounding (TF32, cuDNN's algorithms, atomic sums), races between
streams, pinned memory, compiled code, NCCL or a second card. Child processes do not have it.
"""

from tests.simulated_gpu.controls import Controls
from tests.simulated_gpu.runtime import install, obstacle

__all__ = ["Controls", "install", "obstacle"]
