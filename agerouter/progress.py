"""Progress bars on standard error, drawn only on a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from agerouter.errors import escape_unprintable


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None, completed_count: int = 0
) -> Iterable[Item]:
    """Return an iterable over `items` that draws a progress bar.

    Args:
        items: The items to iterate over.
        label: The text before the bar.
        total: The item count at 100%. The default is the length of `items`, if it has one.
        completed_count: The number of items that an earlier run completed.
    """
    return tqdm(
        items,
        desc=escape_unprintable(label),
        total=total,
        initial=completed_count,
        disable=None,
        leave=False,
    )


class ProgressBar(tqdm):
    """A progress bar for a loop over recordings that prints output between slow steps.

    Args:
        label: The text before the bar.
        total: The number of recordings.
    """

    def __init__(self, label: str, total: int) -> None:
        super().__init__(desc=escape_unprintable(label), total=total, disable=None, leave=False)

    def show_fraction(self, fraction: float) -> None:
        """Show the `fraction` of the current recording that is complete."""
        self.set_postfix_str(f"{fraction:.0%} of this recording")

    @contextmanager
    def track_step(self) -> Iterator[None]:
        """Hide the bar while the block prints, and then advance it by one recording."""
        with self.external_write_mode():
            yield
        self.set_postfix_str("", refresh=False)
        self.update()
