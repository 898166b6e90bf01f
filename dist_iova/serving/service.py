"""Answers a server's requests from one run, or from the run that a nightly root has published."""

import gc
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, NamedTuple, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from dist_iova.errors import DistIovaError, InputError
from dist_iova.serving.recommender import Recommender
from dist_iova.storage.files import Address, Location, reading
from dist_iova.store.ids import read_ids

log = logging.getLogger(__name__)

MOST_K, MOST_IDS, MOST_COLUMNS = 1000, 10_000, 100
SECONDS_A_LOOK, SECONDS_A_RETRY = 2.0, 60.0
_REQUESTS_AT_ONCE = 128
_CURRENT = "current.json"
ALLOWED_FILE = "allowed.parquet"  # beside a night's run, if its job has filters

type Id = int | str
type Ids = Annotated[list[Id], Field(max_length=MOST_IDS, fail_fast=True)]


class Event(TypedDict):
    item: Id
    time: NotRequired[FiniteFloat]
    weight: NotRequired[FiniteFloat]


class _Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    k: Annotated[int, Field(ge=1, le=MOST_K)] = 10
    allow: Ids | None = None
    deny: Ids | None = None
    where: Annotated[dict[str, Id | Ids], Field(max_length=MOST_COLUMNS)] | None = None


class RecommendRequest(_Request):
    user: Id | None = None
    history: Annotated[list[Id | Event], Field(max_length=MOST_IDS, fail_fast=True)] | None = None
    repeats: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.user is None) == (self.history is None):
            raise ValueError("give either a user or a history")
        return self


class SimilarRequest(_Request):
    item: Id


class Scored(TypedDict):
    item: Id
    score: float


class Answer(TypedDict, total=False):
    items: list[Scored]
    popular: bool
    run: str


class Health(TypedDict):
    status: str
    run: str
    night: str | None
    model: str
    users: bool


class _Published(BaseModel):
    night: str


class _Loaded(NamedTuple):
    path: Location
    recommender: Recommender
    has_users: bool


class Service:
    """One thread ranks. Requests that arrive meanwhile are ranked together, so the weights are read once for all."""

    def __init__(self, source: Location, load: Callable[..., Recommender], data: Address | None = None) -> None:
        """`load` takes a run, and as `data` the store in which to look users up."""
        self._source, self._load, self.follows = source, load, (source / _CURRENT).is_file()
        self._data = data
        self._loaded = self._prepare(self._published(), needs_users=data is not None)
        self._failure: tuple[Location | None, float] | None = None  # the run that did not load, and when
        self._waiting: queue.SimpleQueue[tuple[RecommendRequest, Future[Answer]]] = queue.SimpleQueue()
        self._ranking = ThreadPoolExecutor(1, "ranking")

    def health(self) -> Health:
        path, recommender, has_users = self._loaded
        run, night = recommender.run, path.parent.name if self.follows else None
        status = "stale" if self._failure else "ok"
        return {"status": status, "run": run.id, "night": night, "model": run.config.model.name, "users": has_users}

    def recommend(self, request: RecommendRequest) -> Future[Answer]:
        answer = Future[Answer]()
        self._waiting.put((request, answer))
        self._ranking.submit(self._answer_waiting)
        return answer

    def similar(self, request: SimilarRequest) -> Future[Answer]:
        def answer() -> Answer:
            recommender = self._recommender_for(request)
            table = recommender.similar(
                [request.item], request.k, allow=request.allow, deny=request.deny, where=request.where
            )
            return {
                "items": _scored(table["similar"].to_pylist(), table["score"].to_pylist()),
                "run": recommender.run.id,
            }

        return self._ranking.submit(answer)

    def follow(self, stop: threading.Event) -> None:
        """Moves to each newly published run, until `stop` is set."""
        while self.follows and not stop.wait(SECONDS_A_LOOK):
            self.refresh()

    def refresh(self) -> None:
        """Moves to the published run if it is another and is whole. The old one serves until then."""
        path = None
        try:
            path = self._published()
            if self._failure and self._failure[0] == path and time.monotonic() < self._failure[1] + SECONDS_A_RETRY:
                return
            if path != self._loaded.path:
                self._loaded = self._prepare(path, needs_users=self._loaded.has_users)
                gc.collect()  # the old weights may be in a reference cycle
                log.info("Serving %s.", path)
            self._failure = None
        except Exception as error:  # whatever is wrong with the new run, the old one goes on
            if not self._failure or self._failure[0] != path:
                log.error("Still serving %s, because the published run does not load: %s", self._loaded.path, error)
            self._failure = path, time.monotonic()

    def _published(self) -> Location:
        if not self.follows:
            return self._source
        with reading(self._source / _CURRENT):
            night = _Published.model_validate_json((self._source / _CURRENT).read_bytes()).night
        return self._source / "nights" / night / "run"

    def _prepare(self, path: Location, needs_users: bool) -> _Loaded:
        """Loads a run and ranks once with it, so that no request waits for its store or its kernels."""
        beside = path.parent / "data"  # a night's own store, even where the root is mounted at another path
        recommender = self._load(path, data=self._data or (beside if self.follows and beside.is_dir() else None))
        if self.follows and (path.parent / ALLOWED_FILE).is_file():
            recommender.filters = recommender.narrowed(read_ids(path.parent / ALLOWED_FILE), None, None)
        recommender.items.warns = False  # a client's unknown ids would fill the log
        try:
            histories, has_users = recommender.look_up([""]), True
            recommender.item_table  # noqa: B018  # read now, because old nights are removed
        except DistIovaError as error:
            if needs_users or not recommender.model.serves_cold_users:
                raise
            log.warning("Only histories are served, and no user by id: %s", error)
            histories, has_users = recommender.read([[""]]), False
        recommender.rank(histories, 1, recommender.filters)
        return _Loaded(path, recommender, has_users)

    def _recommender_for(self, request: _Request) -> Recommender:
        _, recommender, has_users = self._loaded
        if not has_users and (request.where or getattr(request, "user", None) is not None):
            raise InputError("This server lacks the run's store, which `user` and `where` need. Give only a history.")
        return recommender

    def _answer_waiting(self) -> None:
        alike = defaultdict(list)
        for place in range(min(self._waiting.qsize(), _REQUESTS_AT_ONCE)):
            request, answer = self._waiting.get()
            if answer.set_running_or_notify_cancel():
                alone = request.allow is not None or request.deny is not None or request.where is not None
                alike[request.user is None, request.repeats, place if alone else None].append((request, answer))
        for group in alike.values():
            self._answer(group)

    def _answer(self, group: list[tuple[RecommendRequest, Future[Answer]]]) -> None:
        try:
            results = self._rank([request for request, _ in group])
        except Exception as error:  # raised again where the answer is awaited
            if len(group) == 1:
                group[0][1].set_exception(error)
            else:  # one request's mistake must not fail the others
                for one in group:
                    self._answer([one])
        else:
            for (_, answer), result in zip(group, results, strict=True):
                answer.set_result(result)

    def _rank(self, requests: Sequence[RecommendRequest]) -> list[Answer]:
        """Ranks requests that differ only in their users or histories, and in k."""
        first = requests[0]
        recommender = self._recommender_for(first)
        if first.user is None:
            histories = recommender.read([request.history for request in requests])
        else:
            histories = recommender.look_up([str(request.user) for request in requests])
        filters = recommender.narrowed(first.allow, first.deny, first.where)
        depth = max(request.k for request in requests)
        answers: list[Answer] = []
        for lists in recommender.rank(histories, depth, filters._replace(repeats=first.repeats))[0]:
            for user, items, scores, popular in zip(
                *(array.tolist() for array in (lists.users, lists.items, lists.scores, lists.popular)), strict=True
            ):
                ids = [recommender.items.listed[item] for item in items[: requests[user].k] if item >= 0]
                answers.append({"items": _scored(ids, scores), "popular": popular, "run": recommender.run.id})
        return answers


def _scored(ids: list[Id], scores: list[float]) -> list[Scored]:
    return [{"item": item, "score": score} for item, score in zip(ids, scores, strict=False)]
