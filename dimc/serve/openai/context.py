"""What the routes under /v1 share: finding a request's model, checking its fields, and calling it in batches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio.to_thread
import numpy as np

from dimc.errors import suggest
from dimc.format.dtypes import Array
from dimc.pipeline.batches import groups
from dimc.pipeline.processor import Processor
from dimc.serve.handling import Exchange, Handling, Rejection
from dimc.serve.json_fields import is_tokens, shown
from dimc.serve.limits import Limits
from dimc.serve.served import Catalog, ServedArtifact, ServedFunction

T = TypeVar("T")
_QUICK_CHARACTERS = 2048  # Tokenising more would keep other requests waiting.


def invalid(param: str | None, message: str) -> Rejection:
    return Rejection(400, message, param)


def require_known(fields: Collection[str], known: Collection[str]) -> None:
    """Refuse fields that the route does not know. An unknown field might have been meant to change the result."""
    for name in fields:
        if name not in known:
            raise invalid(name[:60], f"this route has no field {shown(name)}{suggest(name[:60], known)}")


def require_few(texts: Sequence[Sequence[object]], param: str, limits: Limits) -> None:
    """Refuse a request that has no texts, too many, or too many characters."""
    if not 0 < len(texts) <= limits.texts:
        raise invalid(param, f"{param} must have from 1 to {limits.texts} items, not {len(texts)}")
    if sum(map(len, texts)) > limits.characters:
        raise invalid(param, f"the texts of a request may have {limits.characters} characters in all")


def texts_or_tokens(fields: Mapping[str, Any], param: str, limits: Limits) -> list[Any]:
    given = fields.get(param)
    items: list[Any] = [given] if not isinstance(given, list) or (given and is_tokens(given)) else given
    if not all(type(each) is str for each in items) and not all(map(is_tokens, items)):
        raise invalid(param, f"{param} is a text, a list of tokens, or a list of one of those")
    require_few(items, param, limits)
    return items


async def tokenising(characters: int, tokenise: Callable[[], T]) -> T:
    """Call `tokenise`, in a thread if the text is long enough to keep other requests waiting."""
    return await anyio.to_thread.run_sync(tokenise) if characters > _QUICK_CHARACTERS else tokenise()


@dataclass(frozen=True)
class Task:
    """The function of a model that a request asks for."""

    artifact: ServedArtifact
    processor: Processor
    function: ServedFunction


class Context:
    """The served models, as the routes for text and audio find and call them."""

    def __init__(self, catalog: Catalog, handling: Handling) -> None:
        self.catalog = catalog
        self.limits = handling.limits
        self.metrics = handling.metrics
        self.models = {name: each for name, each in catalog.artifacts.items() if each.processor}

    def model(self, name: str) -> ServedArtifact:
        if name not in self.models:
            known = ", ".join(self.models) or "none that was compiled from a checkpoint"
            raise Rejection(404, f"there is no model {shown(name)}; there is {known}", "model", "model_not_found")
        return self.models[name]

    def name_of_only(self, given: str | None, function: str | None) -> str:
        """Return the model that was named, or else the only one that fits. Some routes' clients name none."""
        fitting = [name for name, each in self.models.items() if function is None or function in each.functions]
        if given is None and len(fitting) != 1:
            raise invalid("model", f"this request must name its model, since the server has {len(fitting)} that fit")
        return fitting[0] if given is None else given

    def task(self, exchange: Exchange, model: str, function: str, purpose: str) -> Task:
        artifact = self.model(model)
        if function not in artifact.functions or not artifact.processor:
            raise invalid("model", f"the model {model} cannot {purpose}")
        exchange.model = self.catalog.labels[artifact.functions[function]]
        return Task(artifact, artifact.processor, artifact.functions[function])

    async def rows(self, task: Task, inputs: Mapping[str, Sequence[Any]], output: str) -> tuple[list[Array], int]:
        """Call the model in batches, and return its output for each row of `ids` and the number of tokens.

        Other requests get a turn after each batch.
        """
        sizes = [len(each) for each in inputs["ids"]]
        if sum(sizes) > self.limits.tokens:
            raise invalid(None, f"a request may have {self.limits.tokens} tokens, not {sum(sizes)}")
        found: dict[int, Array] = {}
        for group in groups(sizes, task.artifact.batch_tokens):
            # In their own dtype, they need to be checked only once.
            given = {name: [np.asarray(rows[at], np.int32) for at in group] for name, rows in inputs.items()}
            result = await task.function.call_async(**given)
            found.update(zip(group, result.rows(output), strict=True))
        self.metrics.tokens.labels(self.catalog.labels[task.function]).inc(sum(sizes))
        return [found[at] for at in range(len(sizes))], sum(sizes)
