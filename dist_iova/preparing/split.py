"""The division of events into training, validation and test."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.parallel.threads import run_threaded
from dist_iova.store.chunks import Chunk, chunks, chunks_of
from dist_iova.store.matrix import PARTS, TEST, TRAIN, VALIDATION, Matrix

Indices = NDArray[np.int64]

MOST_HELD_OUT_USERS = 10_000  # in each of the two groups, unless more are asked for
NEW = PARTS  # in place of the part of an event that has none yet


def held_out_sizes(lengths: Indices, parts: tuple[int, ...]) -> Indices:
    """For each user and part, how many events it takes: a tenth for each of `parts`, and the rest for training.

    A tenth that rounds to nothing takes one event, earlier `parts` first, while training keeps one.
    """
    sizes = np.zeros((len(lengths), PARTS), np.int64)
    sizes[:, TRAIN.start] = lengths
    for part in parts:
        sizes[:, part] = np.minimum(np.maximum(lengths // 10, 1), sizes[:, TRAIN.start] - 1)
        sizes[:, TRAIN.start] -= sizes[:, part]
    return sizes


def split(
    matrix: sp.csr_array,
    hold_out: bool,
    seed: int,
    test: sp.csr_array | None = None,
    *,
    times: NDArray[np.int32] | None = None,
    earlier: NDArray[np.int8] | None = None,
    weights: NDArray[np.float32] | None = None,
    in_place: bool = False,
) -> Matrix:
    """Hold out each user's validation events and, unless `test` brings them, the test events.

    They are the latest if there are `times`, and else random. `earlier` has each event's part in the store that is
    continued. `in_place` reorders the matrix's own arrays. A matrix of floats holds ratings, and `weights` lie beside
    its entries.
    """
    drawn = () if not hold_out else (TEST.start, VALIDATION.start) if test is None else (VALIDATION.start,)
    sizes = held_out_sizes(np.diff(matrix.indptr).astype(np.int64), drawn)
    if drawn:
        if not in_place:
            matrix, weights = matrix.copy(), None if weights is None else weights.copy()
        _sort_into_parts(matrix, weights, sizes, seed, times, earlier)
    indices, ratings = matrix.indices, _ratings(matrix)
    if test is not None:
        sizes[:, TEST.start] = np.diff(test.indptr)
        places, given = np.repeat(matrix.indptr[1:], sizes[:, TEST.start]), _ratings(test)
        indices = np.insert(indices, places, test.indices)
        ratings = None if ratings is None else np.insert(ratings, places, np.nan if given is None else given)
        weights = None if weights is None else np.insert(weights, places, 1)
    return Matrix.from_lengths(sizes, indices, matrix.shape[1], ratings, weights=weights)


def draw_groups(users: int, count: int, seed: int) -> tuple[Indices, NDArray[np.bool_]]:
    """`count` users for validation and as many for test, and a mask of the others, who are trained on."""
    groups = np.random.default_rng([seed, count]).permutation(users)[: 2 * count].reshape(2, count)
    trained = np.ones(users, bool)
    trained[groups] = False
    return groups, trained


def split_by_user(
    matrix: sp.csr_array,
    groups: Indices,
    trained: NDArray[np.bool_],
    seed: int,
    weights: NDArray[np.float32] | None = None,
) -> Matrix:
    """The users of the two groups each give a fifth of their events as targets. It reorders the matrix's arrays."""
    sizes = held_out_sizes(np.diff(matrix.indptr).astype(np.int64), ())
    for part, users in zip((VALIDATION.start, TEST.start), groups, strict=True):
        sizes[users, part] = sizes[users, TRAIN.start] // 5
        sizes[users, TRAIN.start] -= sizes[users, part]
    _sort_into_parts(matrix, weights, sizes, seed)
    return Matrix.from_lengths(
        sizes, matrix.indices, matrix.shape[1], _ratings(matrix), trained=trained, weights=weights
    )


def _ratings(matrix: sp.csr_array) -> NDArray[np.float32] | None:
    return matrix.data if matrix.dtype == np.float32 else None


def _sort_into_parts(
    matrix: sp.csr_array,
    weights: NDArray[np.float32] | None,
    sizes: Indices,
    seed: int,
    times: NDArray[np.int32] | None = None,
    earlier: NDArray[np.int8] | None = None,
) -> None:
    """Line up each user's events, and cut the line to `sizes`, which change to suit the parts that are kept."""
    rng = np.random.default_rng(seed)

    def sort(task: tuple[Chunk, Indices]) -> None:
        chunk, noise = task
        owners, wanted = chunk.owners, sizes[chunk.users]
        line = np.argsort(owners << 40 | noise)
        kept = np.full(len(owners), NEW) if earlier is None else earlier[chunk.events].astype(np.int64)
        if times is not None:
            kept[kept != TRAIN.start] = NEW
            line = line[
                np.argsort(
                    (owners << 33 | times[chunk.events].astype(np.int64) << 1 | (kept == NEW))[line], kind="stable"
                )
            ]
        elif earlier is not None:
            line = line[np.argsort((owners << 2 | kept)[line], kind="stable")]
            wanted = _sizes_to_draw(chunk, wanted, kept)
        parts = np.empty(len(owners), np.int64)
        parts[line] = np.repeat(np.tile(np.arange(PARTS), len(wanted)), wanted.ravel())
        if earlier is not None:
            parts = np.where(kept == NEW, parts, kept)
            # A user whose training events have all left the log gets one back: from validation, if there is any.
            parts[line[(np.cumsum(chunk.lengths) - chunk.lengths)[chunk.tally(parts == TRAIN.start) == 0]]] = (
                TRAIN.start
            )
            sizes[chunk.users] = _part_sizes(chunk, parts)
        _group_by_part(chunk, parts, [matrix.indices, matrix.data, weights])

    # The noise is drawn here, in order, so that no thread's timing can change it.
    drawn = ((chunk, rng.integers(1 << 40, size=chunk.lengths.sum())) for chunk in chunks(matrix, "Splitting"))
    run_threaded(sort, drawn)


def split_like(events: Matrix, pairs: Matrix) -> Matrix:
    """Returns `events` with each in the part of its pair. It reorders their arrays."""
    parts, sizes = events.parts_in(pairs), np.zeros((events.users, PARTS), np.int64)

    def group(chunk: Chunk) -> None:
        sizes[chunk.users] = _part_sizes(chunk, parts[chunk.events])
        _group_by_part(chunk, parts[chunk.events], events.columns.values())

    run_threaded(group, chunks_of(events.row_offsets, "Splitting"))
    return Matrix.from_lengths(sizes, items=events.items, **events.columns)


def _group_by_part(chunk: Chunk, parts: NDArray[np.integer], arrays: Iterable[NDArray[Any] | None]) -> None:
    """Reorder each user's entries by part. Within a part they keep their order."""
    order = np.argsort(chunk.owners * PARTS + parts, kind="stable")
    for array in arrays:
        if array is not None:
            array[chunk.events] = array[chunk.events][order]


def _part_sizes(chunk: Chunk, parts: NDArray[np.integer]) -> Indices:
    return np.stack([chunk.tally(parts == part) for part in range(PARTS)], axis=1)


def _sizes_to_draw(chunk: Chunk, wanted: Indices, kept: Indices) -> Indices:
    """New events, which are last in the line, make up what test and validation lack."""
    held, sizes = _part_sizes(chunk, kept), np.zeros_like(wanted)
    spare = np.maximum(chunk.tally(kept == NEW) - (held[:, TRAIN.start] == 0), 0)
    for part in (TEST.start, VALIDATION.start):
        sizes[:, part] = np.clip(wanted[:, part] - held[:, part], 0, spare)
        spare -= sizes[:, part]
    sizes[:, TRAIN.start] = chunk.lengths - sizes.sum(axis=1)
    return sizes
