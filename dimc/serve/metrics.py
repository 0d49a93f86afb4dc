"""What the server tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dimc.serve.served import Catalog, ServedFunction

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """The server's metrics, as Prometheus collects them."""

    def __init__(self, catalog: Catalog) -> None:
        self._models: dict[str, list[ServedFunction]] = {}
        for function, label in catalog.labels.items():
            self._models.setdefault(label, []).append(function)
        self.registry = CollectorRegistry()
        self.requests = Counter("dimc_requests", "Inference requests.", ["model", "code"], registry=self.registry)
        self.seconds = Histogram(
            "dimc_request_seconds", "From request to response.", ["model"], buckets=_SECONDS, registry=self.registry
        )
        self.tokens = Counter("dimc_input_tokens", "Tokens of input texts.", ["model"], registry=self.registry)
        self.output_tokens = Counter("dimc_output_tokens", "Generated tokens.", ["model"], registry=self.registry)
        self.first_token_seconds = Histogram(
            "dimc_first_token_seconds", "From request to token.", ["model"], buckets=_SECONDS, registry=self.registry
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """Read the present counts of each batcher and scheduler."""
        calls = CounterMetricFamily(
            "dimc_calls", "Calls of the function, each of one request or more.", labels=["model"]
        )
        stopped = CounterMetricFamily("dimc_stopped_calls", "Calls that were stopped midway.", labels=["model"])
        waiting = GaugeMetricFamily("dimc_queue_length", "Requests that wait for a call.", labels=["model"])
        running = GaugeMetricFamily("dimc_running_generations", "Generations under way.", labels=["model"])
        cached = GaugeMetricFamily("dimc_cache_tokens", "The timesteps of the pages in use.", labels=["model"])
        budget = GaugeMetricFamily("dimc_cache_budget_tokens", "The most timesteps in use.", labels=["model"])
        preemptions = CounterMetricFamily("dimc_preemptions", "Streams that gave up their pages.", labels=["model"])
        for name, functions in self._models.items():
            calls.add_metric([name], sum(each.calls for each in functions))
            stopped.add_metric([name], sum(each.batcher._stopped_calls for each in functions))
            waiting.add_metric([name], sum(each.waiting for each in functions))
            for scheduler in filter(None, (each.scheduler for each in functions)):
                running.add_metric([name], scheduler.running)
                cached.add_metric([name], scheduler.cached_tokens)
                budget.add_metric([name], scheduler.cache_tokens)
                preemptions.add_metric([name], scheduler.preemptions)
        yield from (calls, stopped, waiting, running, cached, budget, preemptions)
