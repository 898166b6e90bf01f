"""A small S3 server on loopback, in this process, that fails when it is told to."""

import os
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from dist_iova.storage import locks
from dist_iova.storage import s3 as connection
from dist_iova.storage.files import locate

DROP = 0, "the connection is closed without an answer"


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        address, server = urlsplit(self.path), self.server
        bucket, _, key = unquote(address.path)[1:].partition("/")
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = self.command.lower() if key else "list" if query else "bucket"
        if "uploadId" in query or "uploads" in query:
            kind = "create" if "uploads" in query else {"put": "part", "post": "complete", "delete": "abort"}[kind]
        server.requests.append((kind, key or query.get("prefix")))
        failure = server.fail(kind, key) if bucket == "bucket" else (404, "NoSuchBucket")
        if not failure and kind in ("get", "head") and key not in server.objects:
            failure = 404, "NoSuchKey"
        if not failure and "If-None-Match" in self.headers and key in server.objects:
            failure = 412, "PreconditionFailed"
        if failure == DROP:
            self.close_connection = True
        elif failure:
            self.answer(failure[0], f"<Error><Code>{failure[1]}</Code><Message>refused</Message></Error>".encode())
        else:
            self.answer(200, self.perform(kind, key, query, body) or b"")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def perform(self, kind, key, query, body):
        objects, parts = self.server.objects, self.server.parts
        match kind:
            case "get" | "head":
                start, _, end = self.headers.get("Range", "bytes=0-")[6:].partition("-")
                return objects[key][int(start) : int(end) + 1 if end else None]
            case "put":
                objects[key] = body
            case "delete":
                objects.pop(key, None)
            case "list":
                keys = sorted(key for key in list(objects) if key.startswith(query["prefix"]))
                listed = "".join(f"<Contents><Key>{escape(key)}</Key></Contents>" for key in keys)
                return f"<ListBucketResult>{listed}</ListBucketResult>".encode()
            case "create":
                parts[key] = {}
                return b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
            case "part":
                parts[key][int(query["partNumber"])] = body
            case "complete":
                objects[key] = b"".join(part for _, part in sorted(parts.pop(key).items()))
                return b"<CompleteMultipartUploadResult/>"
            case "abort":
                parts.pop(key, None)
        return None

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", '"tag"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class FakeS3(ThreadingHTTPServer):
    """`fail(kind, key)` returns None, DROP, or the status and code to answer with."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts, self.requests = {}, defaultdict(dict), []
        self.root, self.fail = locate("s3://bucket/root"), lambda kind, key: None


@pytest.fixture
def s3(monkeypatch):
    with FakeS3() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(connection, "RETRY_SECONDS", (0, 0, 0, 0))
        monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
        connection._connect.cache_clear()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        connection._connect.cache_clear()
