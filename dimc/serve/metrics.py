"""What the server tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dimc.serve.served import Catalog

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._batchers = {name: function.batcher for name, function in catalog.listed.items()}
        self.registry = CollectorRegistry()
        self.requests = Counter("dimc_requests", "Inference requests.", ["model", "code"], registry=self.registry)
        self.seconds = Histogram(
            "dimc_request_seconds", "From request to response.", ["model"], buckets=_SECONDS, registry=self.registry
        )
        self.tokens = Counter("dimc_input_tokens", "Those of texts.", ["model"], registry=self.registry)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "dimc_calls", "Calls of the function, each of one request or more.", labels=["model"]
        )
        waiting = GaugeMetricFamily("dimc_queue_length", "Requests that wait for a call.", labels=["model"])
        for name, batcher in self._batchers.items():
            calls.add_metric([name], batcher.calls)
            waiting.add_metric([name], batcher.waiting)
        yield from (calls, waiting)
