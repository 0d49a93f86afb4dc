"""Groups work into calls by a budget of tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from dimc.pipeline.text import Item
from dimc.support.progress import progress

T = TypeVar("T")
R = TypeVar("R")
_PORTION_TEXTS = 2048
_PORTION_CHARACTERS = 2**18


def groups(sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group the items into calls, and return their indices.

    Items of similar size go together, and an item above the budget goes alone.
    """
    group: list[int] = []
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        if group and (len(group) + 1) * sizes[number] > budget:
            yield group
            group = []
        group.append(number)
    if group:
        yield group


def map_texts(
    call: Callable[[list[T]], Sequence[R]],
    tokenize: Callable[[Sequence[Item]], list[T]],
    size: Callable[[T], int],
    items: Sequence[Item],
    budget: int,
) -> list[R]:
    """Tokenize the items and call the model on batches of them. The results are in the order of the items.

    They are tokenized in portions, since tokens take much memory.
    """
    results: list[R] = []
    with progress(len(items), "text") as bar:
        for portion in _portions(items):
            inputs = tokenize(portion)
            found: dict[int, R] = {}
            for group in groups([max(size(each), 1) for each in inputs], budget):
                found.update(zip(group, call([inputs[number] for number in group]), strict=True))
                bar.update(len(group))
            results += [found[number] for number in range(len(inputs))]
    return results


def _portions(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    start = 0
    characters = 0
    for end, item in enumerate(items, 1):
        characters += len(item) if isinstance(item, str) else sum(map(len, item))
        if characters >= _PORTION_CHARACTERS or end - start == _PORTION_TEXTS or end == len(items):
            yield items[start:end]
            start = end
            characters = 0


def map_batches(
    call: Callable[[list[T]], Sequence[R]], items: Sequence[T], sizes: Sequence[int], budget: int
) -> list[R]:
    """Call the model on batches of the items, and return the results in the order of the items."""
    results: dict[int, R] = {}
    with progress(sum(sizes), "token") as bar:
        for group in groups(sizes, budget):
            results.update(zip(group, call([items[number] for number in group]), strict=True))
            bar.update(sum(sizes[number] for number in group))
    return [results[number] for number in range(len(items))]
