"""This module shows the operator what the service does: as Prometheus's metrics, and in a log.

Whoever may send images may read the metrics. So scores, labels, the threshold and the members that
object are in the log alone.
"""

import json
import math
import sys
from collections import deque
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from advjury.guard.guard import Guard
from advjury.guard.service.judge import Ruling

RECENT_VERDICTS = 1000
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# These start at zero, because Prometheus sees no increase in a series that has just appeared.
_ERRORS = (400, 401, 408, 413, 499, 500, 503, 504)


class Monitor:
    """The monitor counts requests and verdicts, and writes each verdict to the standard output."""

    def __init__(self, guard: Guard, guard_id: str) -> None:
        self.guard, self.guard_id = guard, guard_id
        self.registry = registry = CollectorRegistry()
        self._recent: deque[bool] = deque(maxlen=RECENT_VERDICTS)
        ProcessCollector(registry=registry)
        Info("advjury_guard", "The guard in service.", registry=registry).info({"id": guard_id})
        self._requests = Counter(
            "advjury_requests",
            "Requests, by route and status.",
            ["route", "status"],
            registry=registry,
        )
        self._errors = Counter(
            "advjury_errors",
            "Failed requests, and failed files within forms.",
            ["status"],
            registry=registry,
        )
        self._latency = Histogram(
            "advjury_request_duration_seconds",
            "Time from the headers of a request to /predict until its answer.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._verdicts = Counter("advjury_verdicts", "Images judged.", registry=registry)
        self._rejections = Counter("advjury_rejections", "Images rejected.", registry=registry)
        self._batches = Counter("advjury_batches", "Batches judged.", registry=registry)
        self.queued = Gauge("advjury_queued_images", "Images in the queue.", registry=registry)
        self.healthy = Gauge("advjury_healthy", "1 while /health answers 200.", registry=registry)
        self._recent_count = Gauge(
            "advjury_recent_verdicts",
            "The number of verdicts that the recent rejection rate is computed from.",
            registry=registry,
        )
        self._recent_rate = Gauge(
            "advjury_recent_rejection_rate",
            f"The share rejected of the last {RECENT_VERDICTS:,} images.",
            registry=registry,
        )
        Gauge(
            "advjury_calibrated_rejection_rate",
            "The false-alarm rate that the threshold is set for.",
            registry=registry,
        ).set(guard.false_alarm_rate)
        self._recent_rate.set(math.nan)
        for status in _ERRORS:
            self._errors.labels(status)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        """Count an answer that took this many `seconds`."""
        self._requests.labels(route, status).inc()
        if route == "/predict":
            self._latency.observe(seconds)
        if status >= 400:
            self.count_error(status)

    def count_error(self, status: int) -> None:
        """Count a request that failed, or a form's file that did."""
        self._errors.labels(status).inc()

    def record(self, rulings: list[Ruling]) -> None:
        """Log and count a batch's verdicts. Only one thread may call this."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        sys.stdout.write("".join(self._line(ruling, now) for ruling in rulings))
        sys.stdout.flush()
        rejected = [ruling.rejected for ruling in rulings]
        self._batches.inc()
        self._verdicts.inc(len(rejected))
        self._rejections.inc(sum(rejected))
        self._recent.extend(rejected)
        self._recent_count.set(len(self._recent))
        self._recent_rate.set(sum(self._recent) / len(self._recent))

    def _line(self, ruling: Ruling, now: str) -> str:
        entry = {
            "time": now,
            **ruling.source._asdict(),
            "guard": self.guard_id,
            "label": ruling.label,
            "confidence": ruling.confidence,
            "score": ruling.score,
            "threshold": self.guard.threshold,
            "rejected": ruling.rejected,
            "objected": ruling.objected,
        }
        return json.dumps(entry) + "\n"
