"""This module shows what other false-alarm rates would catch, and how sure the guard's own is."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean

from advjury.evaluation.results import Row, percent
from advjury.evaluation.thresholds import false_alarm_interval
from advjury.reports.blocks import Cell, Line, Table


def rates_table(trade_off: Sequence[Row], rate: float) -> Table:
    """Return the table of `Guard.trade_off`'s rows, for a guard that is set to this `rate`."""
    rows: list[Line] = []
    for row in trade_off:
        label = f"{100 * row['rate']:g}%" + " (set)" * (row["rate"] == rate)
        if (caught := row["caught"]) is None:
            needed = math.ceil(1 / row["rate"]) - 1
            rows.append([label, Cell("–"), Cell("–"), f"needs {needed:,} calibration images"])
            continue
        worst = min(caught, key=caught.get)
        shares = fmean(caught.values()), caught[worst]
        rows.append([label, *(Cell(percent(share), "", 2 * share - 1) for share in shares), worst])
    header = ("False alarms", "Mean caught, %", "Worst, %", "In group")
    caption = (
        "These are the attacks that the detectors were fitted on (`fitting`), made on the run's "
        "calibration split."
    )
    return Table("rates", "Attacks caught at each false-alarm rate", caption, header, rows)


def interval_sentence(count: int, rate: float) -> str:
    """Return the interval of a threshold from `count` images, and a round number that halves it."""
    round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    more = next(number for number in round_numbers if number >= 4 * count)
    now, then = (" to ".join(map(percent, false_alarm_interval(n, rate))) for n in (count, more))
    return (
        f"The threshold rests on {count:,} images, so on others like them its false-alarm rate is "
        f"{now}% (95% interval); {more:,} would narrow that to {then}%."
    )
