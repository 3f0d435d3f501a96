"""The kernel that torch's dispatcher calls for every operation of `aten` on the card.

Operations of other libraries, such as torchvision's, keep their real kernels and fail.
"""

import functools
import warnings

import torch
from torch._decomp import decomposition_table

from tests.simulated_gpu import graphs, kernels, memory, rules

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_KEYS = "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"


def register():
    """Replace every kernel that would reach the card. Views touch no data, and stay as they are."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operation in _operations():
            if operation.overloadpacket is aten.set_:
                _library.impl(operation, functools.partial(_set, operation), "CUDA")
            elif not _only_views(operation):
                _library.impl(operation, functools.partial(_launch, operation), "CUDA")
        for operation in (aten.lstm.input, aten.gru.input):
            _library.impl(operation, functools.partial(_recurrent, operation), "AutogradCUDA")


def has_kernel(operation):
    """Whether `operation` reaches the card as itself, and not as a view or as other operations."""
    return operation in _operations() and not _only_views(operation)


def _operations():
    names = set().union(*map(torch._C._dispatch_get_registrations_for_dispatch_key, _KEYS))
    for name in names:
        namespace, _, name = name.partition("::")
        family, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, family), overload or "default")


def _only_views(operation):
    resizes = operation.overloadpacket in (aten.resize_, aten.resize_as_)
    return operation.is_view or (torch.Tag.inplace_view in operation.tags and not resizes)


def _launch(operation, *args, **options):
    with graphs.below_torch():
        tensors = kernels.tensors_in((*args, *options.values()))
        rules.check(operation, args, options, tensors)
        if rules.waits(operation, args, options):
            graphs.wait(operation)
        if rules.crosses(operation, args, options):
            graphs.refuse_in_capture("a copy between the host and the card")
        target = options.get("device") or memory.CARD
        if target.type == "cuda" and target.index:
            raise RuntimeError("CUDA error: invalid device ordinal")
        graph = graphs.capturing() if target.type == "cuda" else None
        inputs = graph and graph.note_inputs(args, options)
        results = _on_host(operation, args, options, target.type == "cuda")
        if graph:
            graph.note_call(operation, inputs, results)
    if not operation._schema.returns:
        return None
    return tuple(results) if len(operation._schema.returns) > 1 else results


def _on_host(operation, args, options, stays_on_card):
    """Run the CPU's kernel on the arguments' bytes, and give its results back to the card."""
    originals, storages = {}, {}

    def lower(value):
        if isinstance(value, torch.device):
            return memory.HOST if value.type == "cuda" else value
        if not isinstance(value, torch.Tensor):
            return value
        lowered = value
        if value.is_cuda:
            host = memory.block_of(value).host
            lowered = memory.host_tensor(host, *memory.layout_of(value))
            storages[host.data_ptr(), host.nbytes()] = value.untyped_storage()
        originals[id(lowered)] = value, lowered
        return lowered

    def lift(value):
        if not isinstance(value, torch.Tensor) or not stays_on_card:
            return value
        original, _ = originals.get(id(value), (None, None))
        if original is not None and memory.layout_of(original) == memory.layout_of(value):
            return original
        host = value.untyped_storage()
        storage = storages.get((host.data_ptr(), host.nbytes()))
        storage = memory.allocate(host) if storage is None else storage
        lifted = memory.card_tensor(storage, *memory.layout_of(value))
        if original is None:
            return lifted
        original.data = lifted  # the kernel has resized its output
        return original

    options = {name: kernels.each(lower, value) for name, value in options.items()}
    return kernels.each(lift, kernels.compute(operation, kernels.each(lower, args), options))


def _set(operation, tensor, *args):
    """`Tensor.set_`. The CPU's kernel serves, as it only points the tensor at a storage."""
    if not args:
        tensor.data = tensor.new_empty(0)
        return tensor
    return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), tensor, *args)


def _recurrent(operation, *args):
    """A recurrent layer, which like cuDNN's has no gradient in evaluation mode."""
    results, training = decomposition_table[operation](*args), args[6]
    if torch.backends.cudnn.enabled and not training and results[0].requires_grad:
        results[0].register_hook(_refuse_backward)
    return results


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
