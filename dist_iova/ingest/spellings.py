"""Decides whether two spellings are one id, and whether a marker is no id."""

import logging

import pyarrow as pa
import pyarrow.compute as pc

from dist_iova.errors import InputError

log = logging.getLogger(__name__)

_FLOAT = r"^-?(0|[1-9]\d*)\.\d+([eE]\+?\d+)?$"
_ROUNDED = r"^-?\d([.,]\d{1,5}E\+[12]\d|\.\d+[eE]\+?(1[6-9]|2\d))$"  # as a spreadsheet, or any float, writes a long id
_MARKER = r"(?i)^\s*(n/?a|<na>|null|none|nan|nil|undefined|unknown|\(not set\)|\(null\)|#n/a|#ref!|#value!|[-?]|)\s*$"
_FEW = 5  # fewer ids than this do not show what an id looks like


def as_known(ids: pa.Array, known: pa.Array) -> pa.Array:
    """Return text ids, with `17850.0` for `17850`, or the reverse, where that is the only spelling in `known`."""
    ids, known = ids.cast(pa.large_string()), known.cast(pa.large_string())
    twins = known.take(pc.index_in(_without_decimals(ids), value_set=_without_decimals(known)))
    return pc.if_else(pc.is_in(ids, value_set=known), ids, pc.coalesce(twins, ids))


def _without_decimals(ids: pa.Array) -> pa.Array:
    """Spell `17850.0` as `17850`, unless an id such as `1.5` shows that the decimals mean something."""
    numbers = pc.if_else(pc.match_substring_regex(ids, _FLOAT), ids, None).cast(pa.float64())
    if not pc.all(pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))).as_py():
        return ids
    return pc.coalesce(numbers.cast(pa.int64()).cast(ids.type), ids)


def _any_match(ids: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(ids, pattern).true_count)


def _without_markers(ids: pa.Array, name: str, role: str) -> pa.Array:
    """Put null for an id such as `None`, if the others are too unlike it. Beside any text, `NA` is a name or a code."""
    marked = pc.match_substring_regex(ids, _MARKER)
    if not marked.true_count or len(others := ids.filter(pc.invert(marked))) < _FEW:
        return ids
    if pc.match_substring_regex(others, r"^\s*-?\d+(\.0+)?\s*$").false_count:
        marked = pc.and_not(marked, pc.equal(pc.utf8_upper(ids), "NA"))
    words = _any_match(others, r"^\D*$")
    if markers := ids.filter(marked).tolist():
        reading = "an ordinary" if words else "no"
        log.warning("%s: %s is read as %s %s. Give --missing to say what means none.", name, markers, reading, role)
    return ids if words else pc.if_else(marked, None, ids)


def meant_ids(ids: pa.Array, name: str, role: str, *, find_markers: bool, refuse_spaces: bool) -> pa.Array:
    """Return what each of a log's distinct text ids stands for: itself, another of them, or null for no id."""
    if len(rounded := ids.filter(pc.match_substring_regex(ids, _ROUNDED))):
        raise InputError(
            f"{name} has the {role} {rounded[0].as_py()!r}, which a data frame or a spreadsheet has rounded. "
            "Export the ids as text."
        )
    if role == "item" and pc.all(pc.match_substring_regex(ids, r"^\[.*\]$")).as_py() and _any_match(ids, ", "):
        raise InputError(f"{name} has lists written as text, such as {ids[-1].as_py()[:40]!r}. Give a row an item.")
    bare = pc.utf8_trim(ids, " \N{NO-BREAK SPACE}")
    spaced = pc.not_equal(bare, ids)
    if refuse_spaces and spaced.true_count and len(twins := ids.filter(pc.and_(spaced, pc.is_in(bare, ids)))):
        raise InputError(
            f"{name} has the {role}s {twins[0].as_py()!r} and {twins[0].as_py().strip()!r}, which differ only by "
            "spaces. Give --trim if they are the same, or --no-trim if they are not."
        )
    ids = _without_markers(ids, name, role) if find_markers else ids
    plain = _without_decimals(ids)
    if plain is ids or len(plain.unique()) == len(ids.unique()):
        return ids
    example = ids.filter(pc.not_equal(ids, plain))[0].as_py()
    log.warning(
        "%s has %ss both with and without decimals. Those such as %r are read as integers.", name, role, example
    )
    return plain
