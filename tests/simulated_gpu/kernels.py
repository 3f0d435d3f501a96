"""The card's arithmetic: the CPU's kernels on host tensors, with the card's random generator.

Results round as on a CPU. Half-precision products are summed in float32, as on a card.
"""

import torch

from tests.simulated_gpu.rules import PRODUCTS

aten = torch.ops.aten
_HALVES = torch.float16, torch.bfloat16
_HostGenerator = torch.Generator

replacements = {}
"""Functions that tests have put in the place of operations."""


class CardGenerator(_HostGenerator):
    device = torch.device("cuda", 0)


class _EitherGenerator(type):
    def __call__(cls, device="cpu"):
        return CardGenerator() if torch.device(device).type == "cuda" else _HostGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(metaclass=_EitherGenerator):
    """Takes the place of `torch.Generator`, which asks the driver before it makes a card's."""


generator = CardGenerator()


def each(function, value):
    """`function` of an operation's argument or result, or of every item if that is a sequence."""
    if isinstance(value, list | tuple):
        return [each(function, item) for item in value]
    return function(value)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def compute(operation, args, options):
    """The result of `operation` on host tensors."""
    if operation in replacements:
        return replacements[operation](*args, **options)
    family = operation.overloadpacket
    if family in PRODUCTS and args[0].dtype in _HALVES and not operation._schema.is_mutable:
        return _in_float32(operation, args, options)
    # Only CUDA's softmax kernels convert between precisions.
    if family in (aten._softmax, aten._log_softmax) and args[2]:
        return operation(args[0].float(), args[1], False, **options)
    if family in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return operation(*args[:3], args[0].dtype, **options).to(args[3])
    if torch.Tag.nondeterministic_seeded in operation.tags and options.get("generator") is None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            result = operation(*args, **options)
            generator.set_state(torch.get_rng_state())
        return result
    return operation(*args, **options)


def _in_float32(operation, args, options):
    dtypes = {tensor.dtype for tensor in tensors_in(args)}
    if len(dtypes) > 1:
        raise RuntimeError(f"{operation} expected tensors of the same dtype, but got {dtypes}")
    result = operation(*each(lambda v: v.float() if torch.is_tensor(v) else v, args), **options)
    return each(lambda v: v if v is None else v.to(*dtypes), result)
