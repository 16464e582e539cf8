"""Progress bars on standard error."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def track(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A bar over the items. Redirected to a file, it writes only every ten seconds."""
    interval = 0.2 if sys.stderr.isatty() else 10
    options.setdefault("disable", "TQDM_DISABLE" in os.environ)
    return tqdm(items, f"{description:<10}", mininterval=interval, **options)
