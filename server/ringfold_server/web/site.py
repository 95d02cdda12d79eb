"""The HTTP face of the coordinator. It only reads."""

import asyncio
import base64
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ringfold_server.access import Gate, bearer_token
from ringfold_server.runs.coordinator import Coordinator
from ringfold_server.runs.survey import survey
from ringfold_server.web import metrics, page

_HEALTH = "/healthz"
_SHUTDOWN_SECONDS = 0.5
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": page.CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
}


@contextlib.asynccontextmanager
async def serving(
    coordinator: Coordinator, gate: Gate, port: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # One thread renders snapshots, so that no number of viewers can hold up a verdict.
    with ThreadPoolExecutor(1, "ringfold-web") as renderer:
        application = _Site(coordinator, gate, renderer).application()
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        try:
            await web.SockSite(runner, port, ssl_context=tls).start()
            yield
        finally:
            await runner.cleanup()


class _Site:
    def __init__(self, coordinator: Coordinator, gate: Gate, renderer: ThreadPoolExecutor) -> None:
        self._coordinator = coordinator
        self._gate = gate
        self._renderer = renderer

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        application.router.add_get("/", self._page)
        application.router.add_get("/metrics", self._metrics)
        application.router.add_get(_HEALTH, self._health)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        shown = _token_in(request.headers.get("Authorization", ""))
        if request.path != _HEALTH and (objection := self._gate.objection(shown)):
            if shown:  # A browser's first request never has one.
                self._gate.log_refusal(request.remote or "a stranger", objection)
            raise web.HTTPUnauthorized(
                text=f"{objection}: send it as a bearer token, or as the password of any user\n",
                headers={"WWW-Authenticate": 'Basic realm="Ringfold"'},
            )
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def _page(self, request: web.Request) -> web.Response:
        status = survey(self._coordinator, request.query.get("job", ""))
        plans = {run_id: run.plan for run_id, run in self._coordinator.runs.items()}
        html = await asyncio.wrap_future(self._renderer.submit(page.render, status, plans))
        return web.Response(text=html, content_type="text/html")

    async def _metrics(self, _: web.Request) -> web.Response:
        status = survey(self._coordinator)
        body = await asyncio.wrap_future(self._renderer.submit(metrics.exposition, status))
        return web.Response(body=body, content_type=metrics.CONTENT_TYPE, charset="utf-8")

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")


def _token_in(authorization: str) -> str | None:
    """Browsers cannot be told to send a bearer token, but they do ask for a password."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer_token(authorization)
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return None


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, quoting it, token and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
