"""Putting the simulated card into this process, for good, in the place of CUDA's driver.

Streams, events and the choice of a device do nothing, since every kernel ends before it returns.
"""

import ctypes
import functools
import importlib
import mmap
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.simulated_gpu import dispatch, graphs, kernels, memory

_PRIVATE_FUNCTIONS = (
    "_construct_CUDA_Tensor_From_Storage_And_Metadata",
    "_construct_storage_from_data_pointer",
    "_ensureCUDADeviceGuardSet",
)
_OLDEST_TORCH = "2.14"
_has_context = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
_PROPERTIES = SimpleNamespace(name="Simulated GPU", major=9, minor=0, uuid="simulated")


def obstacle():
    """Why this build of torch cannot hold the simulated card, or None if it can."""
    if sys.platform != "linux" or torch.version.cuda is None:
        return "the simulated GPU needs a CUDA build of torch for Linux"
    if torch.__version__ < _OLDEST_TORCH:
        return f"the simulated GPU needs torch {_OLDEST_TORCH} or later"
    missing = [name for name in _PRIVATE_FUNCTIONS if not hasattr(torch._C, name)]
    if missing:
        return f"the simulated GPU needs {missing[0]}, which torch {torch.__version__} lacks"
    return None


@functools.cache
def install():
    for name in ("torch._dynamo", "lightning.pytorch"):  # on import they inspect the real classes
        importlib.import_module(name)
    torch._C._ensureCUDADeviceGuardSet()
    _pretend_a_context()
    dispatch.register()
    for module in (torch.cuda, torch.cuda.graphs, torch.cuda.memory, torch.cuda.random):
        vars(module).update({n: v for n, v in _driver().items() if hasattr(module, n)})
    torch.Generator = kernels.Generator
    torch.UntypedStorage.__new__ = memory.new_storage
    torch._C._cuda_clearCublasWorkspaces = _nothing
    torch.accelerator.is_available = lambda: False  # or loaders would pin memory
    # Torch's C++ must never choose these libraries. What Python sees of cuDNN is a plain flag.
    torch.backends.cudnn.enabled = False
    type(torch.backends.cudnn).enabled = True
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _pretend_a_context():
    """Answer yes to `CUDAHooks::hasPrimaryContext`, which autograd asks before a backward pass.

    No Python name leads to it, so its entry in the C++ class's table of methods is overwritten.
    """
    folder = Path(torch.__file__).parent
    header = (folder / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    methods = re.findall(r"^ *virtual [^(]*?(\w+)\(", header, re.MULTILINE)
    position = methods.index("hasPrimaryContext") + 1  # the destructor takes two entries
    get_hooks = ctypes.CDLL(folder / "lib/libtorch_cpu.so")["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.c_void_p
    table = ctypes.c_void_p.from_address(get_hooks()).value
    entry = table + position * ctypes.sizeof(ctypes.c_void_p)
    page = ctypes.c_void_p(entry - entry % mmap.PAGESIZE)
    if ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError("The table of torch's CUDA hooks cannot be made writable.")
    ctypes.c_void_p.from_address(entry).value = ctypes.cast(_has_context, ctypes.c_void_p).value


def _nothing(*args, **options):
    pass


class _Selection(nullcontext):
    def __init__(self, device_or_stream):
        super().__init__()


class _Stream:
    device = memory.CARD
    __init__ = wait_stream = _nothing

    def synchronize(self):
        graphs.wait("Stream.synchronize")


def _driver():
    """The names in `torch.cuda` that would call the driver, with their replacements."""
    usage = memory.usage
    return {
        "_lazy_init": _nothing,
        "_lazy_call": lambda function, **options: function(),
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: SimpleNamespace(
            **vars(_PROPERTIES), total_memory=usage.capacity
        ),
        "set_device": _nothing,
        "device": _Selection,
        "default_generators": (kernels.generator,),
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": _Selection,
        "synchronize": lambda device=None: graphs.refuse_in_capture("synchronize"),
        "get_sync_debug_mode": lambda: graphs.SyncDebug.mode,
        "set_sync_debug_mode": graphs.SyncDebug.set,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.Graph.capture,
        "graph_pool_handle": graphs.new_pool,
        "is_current_stream_capturing": lambda: graphs.capturing() is not None,
        "empty_cache": _nothing,
        "mem_get_info": lambda device=None: (usage.capacity - usage.live, usage.capacity),
        "memory_allocated": lambda device=None: usage.live,
        "memory_reserved": lambda device=None: usage.live,
        "max_memory_allocated": lambda device=None: usage.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.live),
    }
