"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from anybit.system.terminal import tell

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


@contextmanager
def step_bar(
    label: str, done: int, total: int, *, enabled: bool
) -> Iterator[Callable[[str], None]]:
    """For steps of a long job, with the time that is left. The callback ends a step, and is given a
    few words on it. Without a terminal, those are printed after every tenth of the steps."""
    from tqdm import tqdm

    is_drawn = enabled and bool(sys.stderr) and sys.stderr.isatty()
    layout = "{desc} {n}/{total} |{bar:30}| {remaining} left{postfix}"
    with tqdm(
        desc=label, initial=done, total=total, bar_format=layout, leave=False, disable=not is_drawn
    ) as bar:

        def advance(words: str) -> None:
            nonlocal done
            done += 1
            bar.set_postfix_str(words, refresh=False)
            bar.update()
            if enabled and not is_drawn and 10 * done // total != 10 * (done - 1) // total:
                tell(f"{label} {done}/{total}, {words}")

        yield advance


def above_bars() -> AbstractContextManager[object]:
    """For printing while a bar may be shown."""
    from tqdm import tqdm

    return tqdm.external_write_mode()
