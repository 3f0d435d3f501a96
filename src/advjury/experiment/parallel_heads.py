"""Fitting many heads at once, in as many processes as repay their start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import joblib
from rich.console import Console
from torch import Tensor

from advjury.detectors import Detector
from advjury.detectors.heads import fitted_state
from advjury.distributed.signals import ignore_signals
from advjury.errors import InputError
from advjury.support.progress import Bar

_START_SECONDS = 6  # a worker imports torch


class Task(NamedTuple):
    """A detector, with the features [N, F] and bool labels [N] that its head learns from."""

    name: str
    detector: Detector
    features: Tensor
    adversarial: Tensor


def fit_heads(tasks: Sequence[Task], title: str, console: Console) -> None:
    """Do `Detector.fit` for each task. A head gets the same weights in any process."""
    costs = [task.detector.head.seconds(len(task.features)) for task in tasks]
    workers = max(1, min(joblib.cpu_count(), sum(cost > 0 for cost in costs)))
    saving = sum(costs) - max([*costs, sum(costs) / workers])
    away = [
        task for task, cost in zip(tasks, costs, strict=True) if cost and saving > _START_SECONDS
    ]
    with Bar(title, console, len(tasks)) as bar:
        states = _elsewhere(away, workers)
        for done, task in enumerate(tasks, 1):
            with on_the_fitting_suite(task.name):
                if any(task is other for other in away):
                    task.detector.head.load_state_dict(next(states))
                    task.detector.calibration = task.features.new_empty(0)
                else:
                    task.detector.fit(task.features, task.adversarial)
            bar.show(done)
        next(states, None)


class _HeadError(InputError):
    """This error already says which detector's head it is about."""


@contextmanager
def on_the_fitting_suite(name: str) -> Iterator[None]:
    """Say which head an error is about, unless an inner block has."""
    try:
        yield
    except _HeadError:
        raise
    except InputError as error:
        raise _HeadError(f"In {name}, on the `fitting` suite: {error}") from None


def _elsewhere(tasks: Sequence[Task], workers: int) -> Iterator[dict[str, Tensor]]:
    if not tasks:
        return
    # The run decides when to stop. Idle workers end by themselves, also after it is killed.
    settings = {"initializer": ignore_signals, "idle_worker_timeout": 10}
    with joblib.parallel_config("loky", inner_max_num_threads=1, **settings):
        pool = joblib.Parallel(workers, return_as="generator", batch_size=1, pre_dispatch="all")
        states = pool(joblib.delayed(fitted_state)(t.detector.head, *t[2:]) for t in tasks)
    for state in states:
        if isinstance(state, InputError):
            raise state
        yield state
