"""Times `dist-iova serve` on loopback, with the default model on a synthetic catalogue.

python benchmarks/serve.py [--items 30000] [--requests 100000] [--times] [--run RUN]
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

import dist_iova
from dist_iova.runs.folder import RunFolder

USERS, HISTORY, CONNECTIONS, ALONE, MOST_SECONDS = 5_000, 20, 32, 2_000, 300


def train(folder: Path, items: int, times: bool) -> Path:
    """Every item has a user. One epoch is enough, because a request's time does not depend on the weights."""
    rng, events = np.random.default_rng(0), max(USERS * HISTORY, 2 * items)
    log = pa.table({"user": rng.integers(USERS, size=events), "item": np.arange(events) % items})
    log = log.append_column("time", pa.array(1_700_000_000 + 60 * np.arange(events))) if times else log
    store = dist_iova.prepare(log, folder / "data", split="next-period" if times else "none")
    dist_iova.train(store, folder / "run", settings={"train.epochs": 1}, refit=False, quiet=True)
    return folder / "run"


@contextmanager
def server(run: Path, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    words = [sys.executable, "-m", "dist_iova", "serve", str(run), "--port", "0", "--device", "cpu", *options]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = ""
            for line in process.stderr:
                said += line
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield int(found[1]), psutil.Process(process.pid)
                    return
            raise SystemExit(said)
        finally:
            process.terminate()


async def ask(port: int, bodies: Iterator[bytes], times: list[float]) -> None:
    """Sends requests in turn on one connection. An HTTP library would take more of the cores than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for body in bodies:
        start = time.perf_counter()
        writer.write(b"POST /recommend HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        assert head.startswith(b"HTTP/1.1 200"), answer
        times.append(time.perf_counter() - start)
    writer.close()


def measure(name: str, served: tuple[int, psutil.Process], bodies: list[bytes], count: int, connections: int) -> None:
    async def load() -> None:
        shared = islice(cycle(bodies), count)
        await asyncio.wait_for(asyncio.gather(*(ask(port, shared, times) for _ in range(connections))), MOST_SECONDS)

    (port, process), times = served, list[float]()
    busy, start = sum(process.cpu_times()[:2]), time.perf_counter()
    asyncio.run(load())
    rate, busy = count / (time.perf_counter() - start), sum(process.cpu_times()[:2]) - busy
    median, tail = 1000 * np.percentile(times, [50, 99])
    cells = f"{median:.2f} | {tail:.2f} | {rate:,.0f} | {1000 * busy / count:.2f} | {process.memory_info().rss >> 20}"
    print(f"| {name} | {count:,} | {connections} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=30_000)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--times", action="store_true", help="train on a log with times, which adds the blend")
    parser.add_argument("--run", type=Path, help="a run of your own, in place of the synthetic one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = given.run or train(Path(scratch), given.items, given.times)
        folder, rng, alone = RunFolder.open(run).served, np.random.default_rng(0), min(ALONE, given.requests)
        items = folder.item_ids.to_pylist()
        users = [json.dumps({"user": user}).encode() for user in folder.user_ids[:USERS].to_pylist()]
        drawn = rng.integers(len(items), size=(USERS, HISTORY))
        histories = [json.dumps({"history": [items[place] for place in row]}).encode() for row in drawn]
        print("| Requests | Count | Connections | Median ms | p99 ms | A second | Server CPU ms each | RSS MiB after |")
        print("|---|" + "--:|" * 7)
        with server(run) as served:
            measure("histories", served, histories, alone, 1)
            measure("users", served, users, alone, 1)
            for quarter in range(1, 5):
                measure(f"histories, quarter {quarter}", served, histories, given.requests // 4, CONNECTIONS)
        allow = Path(scratch, "allow.txt")
        allow.write_text("".join(f"{items[place]}\n" for place in rng.permutation(len(items))[::2]), encoding="utf-8")
        with server(run, "--allow", str(allow)) as served:
            measure("histories, half of the items allowed", served, histories, alone, 1)


if __name__ == "__main__":
    main()
