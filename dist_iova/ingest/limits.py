"""What a log may hold."""

from dist_iova.errors import InputError
from dist_iova.parallel.resources import free_memory

MOST_IDS = 2**31 - 1  # users, and items: indices are 32-bit
MOST_ROWS = 10**10
MOST_ID_BYTES = 4096


def require_within(count: int, limit: int, what: str, name: str) -> None:
    if count > limit:
        raise InputError(f"{name} has {count:,} {what}, and the limit is {limit:,}. Give a part of it.")


def require_memory(needed: int, name: str) -> None:
    if needed > (present := free_memory()):
        raise InputError(
            f"{name} needs {needed / 2**30:,.1f} GiB for its events, and {present / 2**30:,.1f} GiB is free. "
            "Give a part of it, or use a larger machine."
        )
