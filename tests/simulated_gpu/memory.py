"""Tensors of the device `cuda:0` whose bytes lie in host memory, and the count of those bytes.

Only live tensors count. A real card also loses memory to its allocator's cache, to fragments, to
kernels' workspaces and to the pools of graphs.
"""

import gc
from dataclasses import dataclass

import torch

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")


@dataclass
class Usage:
    capacity: int = 80 << 30
    live: int = 0
    peak: int = 0

    def take(self, size):
        if self.live + size > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes, with {self.live} of "
                f"{self.capacity} in use."
            )
        self.live += size
        self.peak = max(self.peak, self.live)

    def leave(self, size):
        """Shrink the card until `size` bytes are free."""
        gc.collect()
        self.capacity = self.live + size


usage = Usage()


class Block:
    """One allocation. It is freed with the last tensor that uses it."""

    size = 0
    pooled = False
    """Whether it was made during a capture."""

    def __init__(self, host):
        usage.take(host.nbytes())
        self.host, self.size = host, host.nbytes()

    def __del__(self, usage=usage):  # bound now, since globals are gone at exit
        usage.live -= self.size


def allocate(host):
    """A storage of the card that shares its bytes with the storage `host`."""
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CARD, host.nbytes())
    storage.block = Block(host)
    return storage


def block_of(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "block") and not storage.nbytes():  # torch makes empty ones itself
        storage.block = Block(torch.UntypedStorage())
    return storage.block


def layout_of(tensor):
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def host_tensor(host, dtype, offset, shape, stride):
    return torch.empty(0, dtype=dtype, device=HOST).set_(host, offset, shape, stride)


def card_tensor(storage, dtype, offset, shape, stride):
    place = {"device": CARD, "data_ptr": storage.data_ptr(), "nbytes": storage.nbytes()}
    layout = {"dtype": dtype, "storage_offset": offset, "size": shape, "stride": stride}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(place | layout, storage)


def new_storage(cls, *args, device=None, **options):
    """`UntypedStorage.__new__`, through which `deepcopy` and `torch.load` ask for a card's memory."""
    if device is None or torch.device(device).type != "cuda":
        options |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **options)
    return allocate(torch.UntypedStorage(*args))
