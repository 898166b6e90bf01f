"""What a log may hold."""

import psutil

from dist_iova.errors import InputError

MOST_IDS = 2**31 - 1  # users, and items: indices are 32-bit
MOST_ROWS = 10**10
MOST_ID_BYTES = 4096


def require_within(count: int, limit: int, what: str, name: str) -> None:
    if count > limit:
        raise InputError(f"{name} has {count:,} {what}, and the limit is {limit:,}. Give a part of it.")


def require_memory(needed: int, name: str) -> None:
    if needed > (present := psutil.virtual_memory().total):
        raise InputError(
            f"{name} needs {needed / 2**30:,.1f} GiB for its events, and this machine has {present / 2**30:,.1f} GiB. "
            "Give a part of it, or use a larger machine."
        )
