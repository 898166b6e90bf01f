"""The HTTP app over a `Service`, and the server that runs it."""

import asyncio
import ipaddress
import logging
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect

from dist_iova.errors import InputError
from dist_iova.serving.service import Answer, RecommendRequest, Service, SimilarRequest

log = logging.getLogger(__name__)

MOST_BODY_BYTES, MOST_CONNECTIONS, LEAST_TOKEN_LENGTH = 1 << 20, 1024, 16
MOST_BODY_SECONDS = 10  # or a client that has stalled would keep its connection, and keep the server from stopping
TOKEN_VARIABLE = "DIST_IOVA_TOKEN"


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """Returns the app. With a `token`, every route but /health needs it as a bearer token."""

    @asynccontextmanager
    async def following(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threading.Thread(target=service.follow, args=(stop,), daemon=True).start()
        yield
        stop.set()

    async def respond[T: BaseModel](
        request: Request, kind: type[T], ask: Callable[[T], Future[Answer]]
    ) -> JSONResponse:
        # The body is not a parameter of the route, which FastAPI would read before the token is checked.
        given = request.headers.get("authorization", "").encode("latin-1")
        if token and not secrets.compare_digest(given, f"Bearer {token}".encode()):
            detail = "Give the server's token in the header `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            body = await asyncio.wait_for(request.body(), MOST_BODY_SECONDS)
            return JSONResponse(await asyncio.wrap_future(ask(kind.model_validate_json(body))))
        except TimeoutError:
            detail = f"The body did not arrive in {MOST_BODY_SECONDS} s."
            return JSONResponse({"detail": detail}, 408, {"Connection": "close"})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            return JSONResponse(
                {"detail": f"{str(first['loc'][0])[:100] if first['loc'] else 'body'}: {first['msg']}"}, 422
            )
        except (InputError, ClientDisconnect) as error:
            return JSONResponse({"detail": str(error)}, 422)

    app = FastAPI(lifespan=following, openapi_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MOST_BODY_BYTES)

    @app.post("/recommend")
    async def recommend(request: Request) -> JSONResponse:
        return await respond(request, RecommendRequest, service.recommend)

    @app.post("/similar")
    async def similar(request: Request) -> JSONResponse:
        return await respond(request, SimilarRequest, service.similar)

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse(service.health())

    return app


def check_access(host: str | None, token: str | None) -> None:
    """Refuses a short token, and an address that other machines can reach without one. None is an unknown address."""
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        loopback = False
    if token is None and not loopback:
        problem = "The app's address is not known" if host is None else f"The host {host!r} is not loopback"
        raise InputError(f"{problem}, so it needs a token. Set {TOKEN_VARIABLE} to a secret.")
    if token is not None and len(token) < LEAST_TOKEN_LENGTH:
        raise InputError(f"The token has {len(token)} characters. Give a secret of {LEAST_TOKEN_LENGTH} or more.")


def run_server(make_service: Callable[[], Service], host: str, port: int, token: str | None) -> None:
    """Serves until the process is interrupted. The address is taken first, because a run is slow to load."""
    check_access(host, token)
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {name}:{port}: {error}. Choose another host or port.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits 40 ms for an ACK
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a lost client keeps its connection for ever
        app = create_app(make_service(), token)
        if token is None:  # or a web page could reach it by pointing a name of its own at loopback
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=[name, "localhost", "127.0.0.1", "[::1]"])
        log.info("Serving on http://%s:%d", name, listener.getsockname()[1])
        # Of uvicorn's two parsers, only h11 limits the size of a request's headers.
        config = uvicorn.Config(app, http="h11", log_config=None, access_log=False, limit_concurrency=MOST_CONNECTIONS)
        uvicorn.Server(config).run([listener])
