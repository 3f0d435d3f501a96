"""What the fixture `simulated_gpu` lets a test change and count."""

from tests.simulated_gpu import dispatch, graphs, kernels, memory


class Controls:
    """The card during one test. Counts start at zero, and `restore` undoes every change."""

    def __init__(self):
        self._capacity = memory.usage.capacity
        graphs.counts.clear()

    @property
    def captures(self):
        """How many captures have begun, the failed ones included."""
        return graphs.counts["captures"]

    @property
    def replays(self):
        return graphs.counts["replays"]

    def limit_memory(self, megabytes):
        """Leave this much free, beside the tensors that are on the card now."""
        memory.usage.leave(int(megabytes * 2**20))

    def replace_kernel(self, aten_overload, function):
        """Let `function` compute `aten_overload` on the card, in replays too.

        It is called with the operation's arguments as CPU tensors of the same strides, so it may call
        `aten_overload` for the right result. Trailing arguments that have their default are left out.
        """
        if not dispatch.has_kernel(aten_overload):
            raise ValueError(f"{aten_overload} has no kernel. Replace an operation that it calls.")
        kernels.replacements[aten_overload] = function

    def restore(self):
        memory.usage.capacity = self._capacity
        kernels.replacements.clear()
