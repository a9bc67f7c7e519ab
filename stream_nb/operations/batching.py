"""Split a stream of items into batches that each fit in one message or transaction."""

from collections.abc import Callable, Iterable, Iterator


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], size_threshold: int
) -> Iterator[list[T]]:
    """Yield batches of `items`, each ending with the item that takes it past `size_threshold`.

    >>> list(batch_by_size(["ab", "cd", "e"], len, 3))
    [['ab', 'cd'], ['e']]
    """
    batch: list[T] = []
    batch_size = 0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size > size_threshold:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch
