"""What Prometheus scrapes."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qmill._engine import Engine

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "qmill_requests",
            "Requests that have ended. A stream that failed counts by its error.",
            ("path", "status"),
            registry=self.registry,
        )
        self.first_token = self._timer("time_to_first_token", "to its first token")
        self.duration = self._timer("request_duration", "to the end of its answer")

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, meaning, value in (
            ("requests_running", "Requests in the engine's steps.", stats.running),
            ("requests_waiting", "Requests that wait for room.", stats.waiting),
            ("cache_usage_ratio", "The share of the cache that requests hold.", stats.cache_use),
        ):
            yield GaugeMetricFamily(f"qmill_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Tokens in prompts.", stats.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were in the cache.", stats.cached_tokens),
            ("generated_tokens", "Tokens in answers.", stats.generated_tokens),
            ("draft_rounds", "Times that a request had drafts in a step.", stats.drafted_rows),
            ("drafted_tokens", "Tokens that speculation guessed.", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that entered answers.", stats.accepted_tokens),
            ("preemptions", "Times that a request gave up its cache.", stats.preemptions),
        ):
            yield CounterMetricFamily(f"qmill_{name}", meaning, value)

    def _timer(self, name: str, until: str) -> Histogram:
        meaning = f"From a request's arrival {until}."
        return Histogram(f"qmill_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
