"""This module finds out whether a device can do the work by trying it."""

import torch

from advjury.errors import InputError, first_line, require


def failure_of(device: str | torch.device) -> str:
    """Return why no kernel runs on `device`, or "" if one does.

    torch also lists a card whose driver is too old, that is taken, or that it has no kernels for.
    """
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # each backend has its own kind
        return first_line(error).partition(". ")[0].rstrip(".")
    return ""


def best_device() -> str:
    """Return `cuda` if there is a GPU that works, and otherwise `cpu`."""
    return "cuda" if torch.cuda.is_available() and not failure_of("cuda") else "cpu"


def refuse_mps(device: str | torch.device) -> None:
    """Refuse Apple's GPUs, which lack the float64 of scores and thresholds."""
    require(
        str(device).partition(":")[0] != "mps",
        "Apple's MPS has no float64, which advjury needs, so use cpu.",
    )


def check_device(device: str | torch.device) -> None:
    """Refuse a device that a user named, unless it works."""
    refuse_mps(device)
    if failure := failure_of(device):
        raise InputError(f"Device '{device}' is not available ({failure}). Try cpu.")
