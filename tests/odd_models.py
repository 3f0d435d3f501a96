"""A small model that can be written in many unusual ways, and a quick experiment for it."""

import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

HABITS = ["in place", "softmax", "squeeze", "checkpoint", "weight norm", "pruned", "locked"]
GROUP = {"groups": {"g": {"attack": "pgd", "eps": 0.1, "steps": 3}}}
EXPERIMENT = {"detectors": ["margin", "mahalanobis"], "fitting": GROUP, "suites": {"s": GROUP}}
EXPERIMENT |= {"guard": {"detector": "mahalanobis"}, "trainer": {"accelerator": "cpu"}}


class WithState(nn.Sequential):
    def get_extra_state(self):
        return {"kept": object}

    def set_extra_state(self, state):
        assert state == {"kept": object}


class Net(nn.Module):
    """The same function of its `seed`, whatever its `habits`."""

    def __init__(self, *habits, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        width, classes = 4 + seed % 3, 3 + seed % 4
        self.conv, self.head = nn.Conv2d(2, width, 3), nn.Linear(width, classes, bias=False)
        self.habits = habits
        if "weight norm" in habits:
            nn.utils.weight_norm(self.conv)
        if "pruned" in habits:
            prune.identity(self.head, "weight")
        if "extra state" in habits:
            self.head = WithState(self.head)
        if "locked" in habits:
            self.lock = threading.Lock()

    def forward(self, x):
        x = x.sub_(0.5).mul_(4) if "in place" in self.habits else (x - 0.5) * 4
        x = x.detach() if "detached" in self.habits else x
        x = torch.from_numpy(x.numpy()) if "numpy" in self.habits else x
        x = F.dropout(x, 0.1) if "random" in self.habits else x
        x = x - x.mean() if "mixes" in self.habits else x
        z = (
            checkpoint(self.conv, x, use_reentrant=True)
            if "checkpoint" in self.habits
            else self.conv(x)
        )
        z = z.tanh().mean((2, 3), keepdim=True)
        z = 8 * self.head(z.squeeze() if "squeeze" in self.habits else z.flatten(1))
        return z.softmax(-1) if "softmax" in self.habits else z


def examples(count, seed=0):
    x = torch.rand(count, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
    return x, Net(seed=seed)(x).argmax(1)
