"""Repeating a step: chunk by chunk, and on a GPU by replaying its CUDA graph."""

from functools import partial

import torch
from torch import Tensor

from advjury.attacks import graphs
from advjury.attacks.problem import Aim, Objective, Problem
from advjury.attacks.steps import State, Step, take, turns


def repeat(
    step: Step,
    problem: Problem,
    objective: Objective,
    state: State,
    times: int | Tensor,
    planned: int,
) -> State:
    """`state` after some steps. A chunk takes them all before the next starts, and so stays in cache.

    The step also finds the clean images as `x`, their goals as `y`, and any `mask`.

    Args:
        times: How many, or a schedule [N, times, F]. Each step then finds its own values as `now`.
        planned: How often the whole search takes this step, which decides what it is worth.
    """
    if next(turns(times), None) is None:
        return state
    given = state | {"x": problem.x, "y": problem.goals, "stalls": torch.zeros_like(problem.y)}
    given |= {} if problem.mask is None else {"mask": problem.mask}
    changed: list[str] = []

    def work(rows: slice) -> tuple[Tensor, ...]:
        part = {name: tensor[rows] for name, tensor in given.items()}
        schedule = times if isinstance(times, int) else times[rows]

        measure = partial(problem.measure, objective=objective, rows=rows)
        changes = None
        if isinstance(objective, Aim):
            aim = Aim(objective.function, tuple(column[rows] for column in objective.columns))
            changes = graphs.replayed(step, problem, aim, part, schedule, planned)
        if changes is None:
            changes = {}
            for now in turns(schedule):
                changes = take(step, part | changes | now, measure, problem.searcher)[0]
        changed[:] = changes
        return tuple(changes.values())

    results = problem.chunks.map(work, len(problem))
    changes = dict(zip(changed, results, strict=True))
    problem.stalls.index_add_(0, problem.places, changes.pop("stalls"))
    return state | changes
