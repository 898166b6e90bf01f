"""Against a server on loopback, with synthetic files in the publishers' layouts."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dist_iova
from dist_iova import cli
from dist_iova.preparing.fetch import DATA_SETS, fetch
from dist_iova.store.matrix import EVERYTHING
from helpers import events

ROWS = "1,010,5,978300760\n2,20,1,978300761\n"
PUBLISHED = {
    "ml-100k": ("ml-100k/u.data", ROWS.replace(",", "\t")),
    "ml-1m": ("ml-1m/ratings.dat", ROWS.replace(",", "::")),
    "ml-10m": ("ml-10M100K/ratings.dat", ROWS.replace(",", "::")),
    "ml-20m": ("ml-20m/ratings.csv", "userId,movieId,rating,timestamp\r\n" + ROWS.replace("\n", "\r\n")),
}
AMAZON = "/ratings_Electronics.csv"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", len(content) + self.server.withheld)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.asked, server.withheld = {AMAZON: ROWS.encode()}, [], 0
        for name, (member, text) in PUBLISHED.items():
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
                archive.writestr(member, text)
            server.files[f"/{name}.zip"] = packed.getvalue()
            monkeypatch.setitem(
                DATA_SETS, name, DATA_SETS[name]._replace(md5=hashlib.md5(packed.getvalue()).hexdigest())
            )
        monkeypatch.setenv("DIST_IOVA_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("DIST_IOVA_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", DATA_SETS)
def test_a_set_is_downloaded_once_and_prepare_reads_it_with_no_options(name, server, tmp_path, caplog):
    path = Path(CliRunner().invoke(cli.app, ["fetch", name]).stdout.removesuffix("\n"))
    assert DATA_SETS[name].terms in caplog.text
    assert events(dist_iova.prepare(path, tmp_path / "data", min_rating=3), EVERYTHING) == {("1", "010")}
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    assert (fetch(name).read_bytes(), len(server.asked)) == (whole, 1)


def test_a_download_with_another_checksum_is_not_kept(server, tmp_path):
    server.files["/ml-1m.zip"] += b"!"
    with pytest.raises(dist_iova.DistIovaError, match="does not have the checksum md5:"):
        fetch("ml-1m")
    assert not list((tmp_path / "cache" / "ml-1m").glob("[!.]*"))


def test_without_a_known_checksum_the_first_one_is_shown_and_held_to(server, caplog):
    download = fetch("amazon-electronics").with_name(AMAZON[1:])
    assert hashlib.sha256(ROWS.encode()).hexdigest() in caplog.text
    download.write_text("damaged")
    fetch("amazon-electronics")
    assert download.read_text() == ROWS
    download.unlink()
    server.files[AMAZON] += b"3,30,1,978300762\n"
    with pytest.raises(dist_iova.DistIovaError, match="If the new file is right, remove"):
        fetch("amazon-electronics")


def test_a_broken_download_is_not_taken_for_the_first(server):
    server.withheld = 10
    with pytest.raises(dist_iova.DistIovaError, match="Cannot download"):
        fetch("amazon-electronics")
    server.withheld, server.files[AMAZON] = 0, 2 * ROWS.encode()
    assert fetch("amazon-electronics").read_text().endswith(2 * ROWS)


def test_a_wrong_name_or_mirror_is_refused_before_any_request(server):
    with pytest.raises(dist_iova.InputError, match="ml-100k, ml-1m"):
        fetch("ml-2m")
    with pytest.raises(dist_iova.InputError, match="holds a login") as refusal:
        fetch("ml-1m", mirror=f"http://ann:secret@127.0.0.1:{server.server_port}")
    assert "secret" not in str(refusal.value)
    assert not server.asked
