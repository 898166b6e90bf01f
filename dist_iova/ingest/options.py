"""The options that say how a log is read. The command line imports this file, so it imports no library."""

from typing import TYPE_CHECKING, Annotated, Literal

if TYPE_CHECKING:  # so that a type checker takes the fields for keywords
    from dist_iova.config import Section as Base
else:
    Base = object

Column = str | int  # a name, or a 0-based position


class ReadingFields(Base):
    """The fields of `LogOptions`, each with its help text."""

    user: Annotated[Column | None, "The column of users: a name or a 0-based position."] = None
    item: Annotated[Column | None, "The column of items."] = None
    rating: Annotated[Column | None, "The column of ratings."] = None
    time: Annotated[Column | None, "The column of times."] = None
    weight: Annotated[Column | None, "A column of weights: a quantity, a play count, seconds watched."] = None
    event: Annotated[Column | None, "The column that names the kind of event."] = None
    event_weights: Annotated[dict[str, float] | None, "An event's weight. Below 0 is a dislike; 0 is dropped."] = None
    min_rating: Annotated[float | None, "The least rating that counts as positive."] = None
    missing: Annotated[list[str] | None, "A marker that means 'no id', such as guest or -1."] = None
    time_format: Annotated[str | None, "How times are written, such as %d/%m/%y."] = None
    format: Annotated[
        Literal["csv", "tsv", "jsonl", "json", "lists", "parquet"] | None,
        "csv, tsv, json, jsonl, lists or parquet, where the file does not show it.",
    ] = None
    sep: Annotated[str | None, "The separator, where it is not found."] = None
    encoding: Annotated[str, "The encoding of text, such as cp1252 or utf-16. The default is utf-8."] = "utf-8"
    header: Annotated[bool | None, "Whether the first row names the columns."] = None
    trim: Annotated[bool | None, "Whether spaces around an id are dropped."] = None
