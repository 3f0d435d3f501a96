"""What CUDA refuses and a CPU allows, and which operations make the host wait for the card.

Waits are known from torch's tags and from a short list, so a rare one may pass unnoticed.
"""

import torch

aten = torch.ops.aten

_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READ_A_STATUS = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig}
PRODUCTS = {
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot),
    *(aten.convolution, aten.convolution_backward),
}


def check(operation, args, options, tensors):
    """Raise what CUDA would raise for this call, whose tensor arguments are `tensors`."""
    family = operation.overloadpacket
    if family in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{operation} is not implemented on CUDA for {args[0].dtype}")
    generator = options.get("generator")
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if family in _COPIES or options.get("device") is not None:
        return
    if family in _INDEXING:
        tensors = [args[0], *args[2:3]]  # the indices may be anywhere
    # A single number may stay on the host, unless the result is to go there.
    strays = [t for t in tensors if torch.is_tensor(t) and not t.is_cuda]
    target = options.get("out", args[0] if args else None)
    needs_target = operation._schema.is_mutable or family in _INDEXING
    if any(t.ndim or (needs_target and t is target) for t in strays):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} found cuda:0 and "
            f"{strays[0].device}"
        )


def crosses(operation, args, options):
    """Whether this call is a copy between the host and the card."""
    if operation.overloadpacket not in _COPIES:
        return False
    other = args[1].device if operation is aten.copy_.default else options.get("device")
    return other is not None and other.type != args[0].device.type


def waits(operation, args, options):
    """Whether the host stands still until the card has finished this call."""
    family = operation.overloadpacket
    if family in _COPIES:
        non_blocking = options.get("non_blocking") or any(args[2:])
        return crosses(operation, args, options) and not non_blocking
    if family in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool]
        sends_value = len(args) > 2 and not (torch.is_tensor(args[2]) and args[2].is_cuda)
        if sends_value and len(masks) == len(indices) == 1:  # torch makes it a `masked_fill_`
            return not masks[0].is_cuda
        return bool(masks) or sends_value or not all(index.is_cuda for index in indices)
    if options.get("output_size") is not None:  # `repeat_interleave` need not ask for it
        return False
    return family in _READ_A_STATUS or not _WAITING_TAGS.isdisjoint(operation.tags)
