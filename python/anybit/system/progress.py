"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Progress = Callable[[int, int], None]


@contextmanager
def progress_bar(label: str, *, enabled: bool, delay: float = 0) -> Iterator[Progress | None]:
    """Give a callback `(done, total)` that draws a bar, or None if there is no terminal for it.

    The bar appears after `delay` seconds, and leaves no trace.
    """
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield None
        return

    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}% |{bar:30}| {elapsed}"
    with tqdm(desc=label, total=1, bar_format=layout, leave=False, delay=delay) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


def above_bars() -> AbstractContextManager[object]:
    """For printing while a bar may be shown."""
    from tqdm import tqdm

    return tqdm.external_write_mode()
