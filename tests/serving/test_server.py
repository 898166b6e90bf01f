import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

import dist_iova
from dist_iova.serving import service as answering
from dist_iova.serving.app import MOST_BODY_BYTES, check_access, create_app
from dist_iova.serving.service import RecommendRequest, Service
from helpers import ROOT, SMALL

TOKEN = "a-secret-of-20-chars"


@pytest.fixture(scope="module")
def service(run):
    return Service(run.path, dist_iova.load)


@pytest.fixture(scope="module")
def client(service):
    with TestClient(create_app(service)) as client:
        yield client


def assert_same(answer, table, column="item"):
    assert [row["item"] for row in answer["items"]] == table[column].to_pylist()
    assert [row["score"] for row in answer["items"]] == pytest.approx(table["score"].to_pylist(), abs=1e-5)


REQUESTS = [
    {"user": 7},
    {"user": "8", "k": 3, "repeats": True},
    {"user": "nobody", "k": 2},
    {"user": 9, "k": 1000},
    {"history": [1, "5", "mystery"], "k": 4},
    {"history": [{"item": 1, "time": 9, "weight": 2}, {"item": "5", "time": 3.5}]},
    {"history": []},
    {"history": [1], "allow": [1, 2, 3, 4], "deny": [3]},
    {"history": [1], "allow": [1, 2], "repeats": True},
]


def wanted_for(loaded, request):
    options = {name: value for name, value in request.items() if name not in ("user", "history")}
    who = {"users": [request["user"]]} if "user" in request else {"histories": [request["history"]]}
    return loaded.recommend(**who, **options)


def test_the_server_gives_the_loaded_runs_answers(client, run):
    loaded = dist_iova.load(run)
    for request in REQUESTS:
        answer, wanted = client.post("/recommend", json=request).json(), wanted_for(loaded, request)
        assert_same(answer, wanted)
        assert (answer["popular"], answer["run"]) == (wanted["popular"][0].as_py(), run.id)
    answer = client.post("/similar", json={"item": "9", "k": 3, "allow": [1, 2, 3, 4]}).json()
    assert_same(answer, loaded.similar([9], 3, allow=[1, 2, 3, 4]), "similar")
    assert client.get("/health").json() == {
        "status": "ok",
        "run": run.id,
        "night": None,
        "model": "iova",
        "users": True,
    }


def test_requests_that_wait_are_ranked_together_and_keep_their_own_answers(service, run, monkeypatch):
    busy, sizes, rank = threading.Event(), [], service._rank
    monkeypatch.setattr(service, "_rank", lambda requests: (sizes.append(len(requests)), rank(requests))[1])
    service._ranking.submit(busy.wait)
    bad, dropped = (service.recommend(RecommendRequest(user=1, allow=allow)) for allow in (["mystery"], None))
    answers = [service.recommend(RecommendRequest(**request)) for request in REQUESTS]
    dropped.cancel()
    busy.set()
    loaded = dist_iova.load(run)
    for request, answer in zip(REQUESTS, answers, strict=True):
        assert_same(answer.result(30), wanted_for(loaded, request))
    assert isinstance(bad.exception(), dist_iova.InputError)
    assert sorted(sizes) == [1, 1, 1, 1, 3, 3]


def test_a_refused_history_does_not_fail_those_ranked_with_it(service):
    busy = threading.Event()
    service._ranking.submit(busy.wait)
    bad, good = (service.recommend(RecommendRequest(history=[{"item": 1, "weight": weight}])) for weight in (0, 1))
    busy.set()
    assert isinstance(bad.exception(30), dist_iova.InputError)
    assert len(good.result(30)["items"]) == 10


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("recommend", "{}", "either a user or a history"),
        ("recommend", '{"user": 1, "history": [1]}', "either a user or a history"),
        ("recommend", '{"user": 1, "k": 1001}', "k: .* 1000"),
        ("recommend", '{"user": 1, "k": NaN}', "k: "),
        ("recommend", '{"user": true}', "user: "),
        ("recommend", '{"user": "\\ud800"}', "Invalid JSON"),
        ("recommend", '{"user": 1, "alow": [1]}', "alow: "),
        ("recommend", '{"user": 1, "allow": "in-stock.txt"}', "allow: .*array"),
        ("recommend", '{"user": 1, "allow": ["in-stock.txt"]}', "none is known"),
        ("recommend", '{"user": 1, "deny": ["50.0"]}', "has the item '50'"),
        ("recommend", '{"history": [[1]]}', "history: "),
        pytest.param("recommend", json.dumps({"history": [1] * 10_001}), "at most 10000", id="long"),
        ("recommend", '{"history": [{"item": 1, "rating": 1}]}', "history: "),
        ("recommend", '{"history": [{"item": 1, "weight": -1}]}', "is not an event"),
        ("recommend", "[", "Invalid JSON"),
        ("similar", '{"item": "in-stock.txt"}', "none is known"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_its_text_is_no_path(client, route, body, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in-stock.txt").write_text("2\n")
    response = client.post(f"/{route}", content=body)
    assert response.status_code == 422
    assert re.search(message, response.json()["detail"])


def test_a_body_past_the_limit_is_refused_with_or_without_its_length(client):
    body = b" " * MOST_BODY_BYTES + b'{"user": 1}'
    assert [client.post("/recommend", content=content).status_code for content in (body, iter([body]))] == [413, 413]
    assert client.post("/recommend", content=body[-MOST_BODY_BYTES:]).status_code == 200


def test_a_body_that_stalls_is_not_waited_for(service, monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr("dist_iova.serving.app.MOST_BODY_SECONDS", 0.05)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://localhost")
    assert asyncio.run(client.post("/recommend", content=stalling())).status_code == 408


def test_a_token_guards_all_but_health(service):
    client = TestClient(create_app(service, TOKEN))
    for route, body in (("/recommend", {"user": 1}), ("/similar", {"item": 1})):
        headers = {}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": f"Bearer {TOKEN}"}
        assert [client.post(route, json=body, headers=each).status_code for each in headers] == [401, 401, 200]
    assert client.get("/health").status_code == 200


def test_only_loopback_is_served_without_a_token():
    for host in ("127.0.0.1", "localhost", "::1"):
        check_access(host, None)
    for host in ("0.0.0.0", "::", "", "shop.invalid"):
        check_access(host, TOKEN)
        for token in (None, ""):
            with pytest.raises(dist_iova.InputError, match="token"):
                check_access(host, token)


def test_a_port_that_is_taken_is_refused(run, call):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = call("serve", run.path, "--port", taken.getsockname()[1])
    assert (status, "Cannot listen" in errors) == (2, True)


def test_a_run_without_its_store_serves_histories(run, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "run")
    dist_iova.load(moved).run.note_store_moved(tmp_path / "gone")
    client = TestClient(create_app(Service(moved, dist_iova.load)))
    assert [client.post("/recommend", json=body).status_code for body in ({"history": [1]}, {"user": 1})] == [200, 422]
    assert client.get("/health").json()["users"] is False


def test_a_root_is_followed_without_failing_a_request_and_a_damaged_night_is_passed_over(
    store, run, tmp_path, monkeypatch
):
    def publish(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "current.json")

    def await_health(status, night):
        deadline = time.monotonic() + 60
        while [*map(client.get("/health").json().get, ("status", "night"))] != [status, night]:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def ask():
        runs = set()
        while not done.is_set():
            runs.add(client.post("/recommend", json={"user": 7}).raise_for_status().json()["run"])
        return runs

    monkeypatch.setattr(answering, "SECONDS_A_LOOK", 0.01)
    for night in ("first", "damaged", "storeless"):
        shutil.copytree(run.path, tmp_path / "nights" / night / "run")
    max(tmp_path.glob("nights/damaged/run/weights/*/*.safetensors")).write_bytes(b"torn")
    dist_iova.load(tmp_path / "nights/storeless/run").run.note_store_moved(tmp_path / "gone")
    second = dist_iova.train(
        store, tmp_path / "nights/second/run", settings=SMALL | {"train.epochs": 1}, refit=False, quiet=True
    )
    publish('{"night": "first"}')
    done = threading.Event()
    with TestClient(create_app(Service(tmp_path, dist_iova.load))) as client, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            for bad in ('{"night": "damaged"}', '{"night": "storeless"}', '{"night": "missing"}', "{"):
                publish(bad)
                await_health("stale", "first")
                publish('{"night": "first"}')
                await_health("ok", "first")
            publish('{"night": "second"}')
            await_health("ok", "second")
            assert_same(
                client.post("/recommend", json={"user": 7}).json(), wanted_for(dist_iova.load(second), {"user": 7})
            )
        finally:
            done.set()
        assert asking.result() == {run.id, second.id}


def test_the_app_for_another_server_always_needs_a_token(run, monkeypatch):
    monkeypatch.delenv("DIST_IOVA_TOKEN", raising=False)
    with pytest.raises(dist_iova.InputError, match="needs a token"):
        dist_iova.asgi_app(run)
    monkeypatch.setenv("DIST_IOVA_TOKEN", TOKEN)
    client = TestClient(dist_iova.asgi_app(run, allow=[2]))
    assert client.post("/recommend", json={"history": [1]}).status_code == 401
    answer = client.post("/recommend", json={"history": [1]}, headers={"Authorization": f"Bearer {TOKEN}"}).json()
    assert [row["item"] for row in answer["items"]] == [2]


def test_a_released_root_is_served_from_wherever_it_is_mounted(tmp_path):
    root = shutil.copytree(ROOT / "tests/stored/0.2/nightly", tmp_path / "elsewhere")
    night = json.loads((root / "current.json").read_text())["night"]
    lists = pq.read_table(root / "nights" / night / "lists.parquet")
    user = lists["user"][0].as_py()
    wanted = lists.filter(pc.equal(lists["user"], user))
    assert_same(Service(root, dist_iova.load).recommend(RecommendRequest(user=user, k=len(wanted))).result(30), wanted)


def test_the_command_serves_on_loopback_until_it_is_stopped(run, tmp_path):
    (tmp_path / "allow.txt").write_text("2\n3\n")
    words = sys.executable, "-m", "dist_iova", "serve", run.path, "--port", "0", "--allow", tmp_path / "allow.txt"
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "http://127.0.0.1:" in line).split()[-1]
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                assert {row["item"] for row in client.post("/recommend", json={"history": [1]}).json()["items"]} == {
                    2,
                    3,
                }
                assert client.get("/health", headers={"Host": "shop.invalid"}).status_code == 400
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 128 + signal.SIGTERM
