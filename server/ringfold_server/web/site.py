"""The HTTP face of the coordinator. It only reads."""

import asyncio
import base64
import contextlib
import hmac
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ringfold_protos.address import Address
from ringfold_protos.protocol.history import History
from ringfold_protos.protocol.trust import digest
from ringfold_server.jobs import claims
from ringfold_server.serving import ports
from ringfold_server.serving.gate import Forbidden, Gate, Unknown, bearer_token
from ringfold_server.serving.shell import Shell
from ringfold_server.serving.tokens import Grant, Role
from ringfold_server.serving.watched import Watched
from ringfold_server.web import metrics, page

_HEALTH = "/healthz"
ROUTES = ("/", "/metrics", _HEALTH)
_SHUTDOWN_SECONDS = 0.5
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": page.CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Site:
    """It takes clear text only on loopback and for its health check, unless it `is_insecure`."""

    def __init__(
        self, shell: Shell, gate: Gate, files: Sequence[Watched[Any]], *, is_insecure: bool
    ) -> None:
        self._shell = shell
        self._gate = gate
        self._files = files
        self._is_insecure = is_insecure
        # One thread renders snapshots, so that no number of viewers can hold up a verdict.
        self._renderer = ThreadPoolExecutor(1, "ringfold-web")

    @contextlib.asynccontextmanager
    async def serving(
        self, listening: Sequence[socket.socket], tls: ssl.SSLContext
    ) -> AsyncIterator[None]:
        async def serve(connection: socket.socket, is_tls: bool) -> None:
            assert runner.server is not None
            await asyncio.get_running_loop().connect_accepted_socket(
                runner.server, connection.dup(), ssl=tls if is_tls else None
            )

        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        application = web.Application(middlewares=[self._guard])
        for path, handler in zip(ROUTES, (self._page, self._metrics, self._health), strict=True):
            application.router.add_get(path, handler)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        accepting = asyncio.create_task(ports.accept(listening, serve))
        with self._renderer:
            try:
                yield
            finally:
                accepting.cancel()
                await asyncio.wait([accepting])
                await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != _HEALTH:
                self._check_is_private(request)
                self._grant(request)
            response = await handler(request)
        except (Unknown, Forbidden) as refusal:
            if "Authorization" in request.headers:  # A browser's first request never has a token.
                self._gate.log_refusal(request.remote, refusal)
            if isinstance(refusal, Forbidden):
                raise web.HTTPForbidden(text=f"{refusal}\n", headers=_HEADERS) from None
            raise web.HTTPUnauthorized(
                text=f"{refusal}: send it as a bearer token, or as the password of any user\n",
                headers={"WWW-Authenticate": 'Basic realm="Ringfold"'},
            ) from None
        response.headers.update(_HEADERS)
        return response

    def _check_is_private(self, request: web.Request) -> None:
        """No redirect, which a scraper would follow for ever with its token in the clear."""
        if not (
            request.secure or self._is_insecure or Address(request.remote or "", 0).is_loopback
        ):
            raise Forbidden("clear text is served only on loopback: use https://")

    def _grant(self, request: web.Request, *jobs: str) -> Grant:
        if hmac.compare_digest(digest(request.query.get("key", "")), digest(self._gate.page_key)):
            return Grant(Role.READ)
        token = _token_in(request.headers.get("Authorization", ""))
        return self._gate.check(digest(token), Role.READ, *jobs)

    async def _page(self, request: web.Request) -> web.Response:
        job = request.query.get("job", "")
        grant = self._grant(request, *(claims.roots_of_name(self._shell.jobs, job) if job else ()))
        status = self._shell.status(job, grant.covers)
        plans = {run_id: run.plan for run_id, run in self._shell.jobs.runs.items()}
        problems = [file.problem for file in self._files if file.problem]
        leads = self._shell.leads

        def render() -> str:
            history = self._history(
                lambda name: job in ("", name) and grant.covers(name),
                page.MOST_ENDED_RUNS,
                page.MOST_CHANGES,
            )
            shown = problems if grant.role is Role.ADMIN else []
            return page.render(status, plans, history, shown, leads=leads)

        html = await asyncio.wrap_future(self._renderer.submit(render))
        return web.Response(text=html, content_type="text/html")

    async def _metrics(self, request: web.Request) -> web.Response:
        grant = self._grant(request)
        status = self._shell.status("", grant.covers)
        broken = {file.kind: bool(file.problem) for file in self._files}
        leads = self._shell.leads

        def render() -> bytes:
            history = self._history(grant.covers, metrics.MOST_ENDED_RUNS, 0)
            return metrics.exposition(status, history, broken, leads=leads)

        body = await asyncio.wrap_future(self._renderer.submit(render))
        return web.Response(body=body, content_type=metrics.CONTENT_TYPE, charset="utf-8")

    def _history(self, wanted: Callable[[str], bool], *limits: int) -> History:
        term = self._shell.term
        return term.store.read_history(wanted, *limits) if term else History(())

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")


def _token_in(authorization: str) -> str:
    """Browsers cannot be told to send a bearer token, but they do ask for a password."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer_token(authorization)
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, quoting it, token and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
