"""A detector's fitted state travels in its `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from advjury.errors import NotFittedError
from advjury.support.imports import is_bundled


class Fitted(nn.Module):
    """This module's buffers are empty until it is fitted, and take their shapes from the data."""

    added_state: ClassVar[Sequence[str]] = ()
    """An earlier format lacks these buffers. They stay empty when such a state is loaded."""

    def declare(self, *names: str) -> None:
        """Register empty buffers, to be assigned when fitting."""
        for name in names:
            self.register_buffer(name, torch.empty(0, device="cpu"))

    def keep_tensors(self, named: Mapping[str, Any]) -> None:
        """Make buffers of the tensors that a user's class holds, or once held, as plain attributes."""
        if is_bundled(type(self)):
            return
        for name, value in list(named.items()):
            stored = name in self._buffers or name in self._parameters or hasattr(type(self), name)
            if isinstance(value, Tensor) and "." not in name and not stored:
                vars(self).pop(name, None)
                self.register_buffer(name, value.detach())

    def require_fitted(self, buffer: Tensor, remedy: str) -> None:
        """Raise `NotFittedError` while `buffer` is still empty."""
        if buffer.numel() == 0:
            raise NotFittedError(f"{type(self).__name__} is not fitted. {remedy}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        keys = (key for key in state_dict if key.startswith(prefix) and "_extra_state" not in key)
        self.keep_tensors({key.removeprefix(prefix): state_dict[key] for key in keys})
        for name in self.added_state:
            state_dict.setdefault(prefix + name, torch.empty(0, device="cpu"))
        for name, buffer in self._buffers.items():
            stored = state_dict.get(prefix + name)
            if buffer is not None and stored is not None:
                with torch.inference_mode(False):
                    self._buffers[name] = torch.empty_like(stored, device=buffer.device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def migrated(state: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Return a stored `state` of `module`, with the `added_state` that its format lacked."""
    parts = ((name, part) for name, part in module.named_modules() if isinstance(part, Fitted))
    keys = (f"{name}.{key}".lstrip(".") for name, part in parts for key in part.added_state)
    return {**{key: torch.empty(0, device="cpu") for key in keys}, **state}
