"""Follows docs/tutorial.md, from the page's own text."""

import csv
import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pyarrow.parquet as pq
from test_docs import blocks

from helpers import ROOT


def start_server(stack, words):
    """Returns its address. It takes a free port in place of the page's."""
    words[words.index("--port") + 1] = "0"
    server = subprocess.Popen([sys.executable, "-m", "dist_iova", *words], stderr=subprocess.PIPE, text=True)
    stack.enter_context(server)
    stack.callback(server.terminate)
    return next(line for line in server.stderr if "http://127.0.0.1:" in line).split()[-1]


def test_the_tutorial_leads_from_a_log_to_a_request(call):
    printed, answers = {}, []
    with ExitStack() as stack:
        for language, text in blocks(ROOT / "docs/tutorial.md"):
            if language == "python":
                exec(text, {})
            elif language == "yaml":
                Path("job.yaml").write_text(text)
            for program, *words in map(shlex.split, [] if language else text.splitlines()):
                if words[0] == "serve":
                    address = start_server(stack, words)
                elif program == "curl":
                    url = words[0].replace("127.0.0.1:8000", address)
                    answers.append(httpx.post(url, content=words[2], trust_env=False, timeout=60).json())
                else:
                    status, printed[words[0]], errors = call(*words)
                    assert (program, status) == ("dist-iova", 0), errors

    lead, margin = re.search(r"([+-][\d.]+) ± ([\d.]+)", printed["evaluate"]).groups()
    assert float(lead) > float(margin)
    with Path("toys.csv").open(newline="") as file:
        toys = list(csv.DictReader(file))
    assert {row["title"].split()[0] for row in toys} == {"Toys"}
    assert any(row["because_1_title"].startswith("Toys") for row in toys)
    assert printed["similar"].count("Toys no.") == 3
    published = pq.read_table(json.loads(Path("nightly/current.json").read_text())["lists"])
    assert len(published["title"].drop_null()) == 90 * 10
    assert [[int(row["item"][4:]) % 4 for row in answer["items"]] for answer in answers] == [[1] * 3, [2] * 3]
