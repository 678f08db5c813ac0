"""The console's routes, and the rendering of its pages."""

import logging
import secrets
import time
from collections import deque
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import counted, printable
from tiered._config.urls import redact_url
from tiered._tools.console import guards, pages
from tiered._tools.console.watch import Watch
from tiered._tools.operator import key_names, tables, traffic, words
from tiered._tools.operator.actions import failure
from tiered._tools.operator.operator import Operator

logger = logging.getLogger("tiered.console")

_ASSETS = {
    "console.css": ("text/css", ("drill/report/page.css", "console/static/console.css")),
    "console.js": ("text/javascript", ("console/static/console.js",)),
}


class Performed(NamedTuple):
    time: float
    who: str
    text: str
    result: str


class Console:
    """An ASGI app. Its handlers block, so Starlette runs them on threads."""

    def __init__(self, operator: Operator, allow_writes: bool) -> None:
        self._operator = operator
        self._allow_writes = allow_writes
        # If set, only requests that bring it are let in.
        self.token = ""
        self.watch = Watch(operator)
        self._action_log: deque[Performed] = deque(maxlen=pages.ROWS)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_visible,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters.update(written=key_names.written, sentence=_sentence)
        self._templates.globals.update(
            words=words,
            tables=tables,
            counted=counted,
            ordered=_ordered,
            states=pages.STATES,
            rows=pages.ROWS,
            page_size=pages.KEYS_A_PAGE,
            recent=traffic.RECENT,
            allow_writes=allow_writes,
            redis=redact_url(operator.settings.url),
            prefix=operator.settings.prefix,
        )
        self._pages = shown = pages.Pages(operator, self.watch)
        views = (shown.namespace, shown.keys, shown.key, shown.log)
        self._views = {"": shown.fleet, **{view.__name__: view for view in views}}
        self._router = Router(
            [
                *(Route(f"/{path}", partial(self._admit, path)) for path in self._views),
                Route("/action", partial(self._admit, "action"), methods=["GET", "POST"]),
                *(Route(f"/{name}", partial(_asset, name)) for name in _ASSETS),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def close(self) -> None:
        self.watch.close()
        self._operator.close()

    def _admit(self, path: str, request: Request) -> Response:
        query = dict(request.query_params)
        given = query.pop("token", "") or request.headers.get(guards.TOKEN_HEADER, "")
        if self.token and not secrets.compare_digest(given.encode(), self.token.encode()):
            return self._render(request, path, {}, "locked", 403)
        self.watch.look()
        return (
            self._action(request, query) if path == "action" else self._page(request, path, query)
        )

    def _page(
        self, request: Request, path: str, query: pages.Query, performed: Performed | None = None
    ) -> Response:
        view, code = (
            self._views[path],
            503 if performed and performed.result in ("failed", "unknown") else 200,
        )
        render = partial(self._render, request, path, query, performed=performed)
        try:
            return render(view.__name__, code, **view(query))
        except ConfigError as error:
            return render("refusal", 400, reason=str(error))
        except TieredError as error:
            return render("waiting", code, failure=str(error))

    def _action(self, request: Request, query: pages.Query) -> Response:
        """A GET asks. A POST to the same address does it, and shows the page that `back` names."""
        render = partial(self._render, request, "action", query)
        if not self._allow_writes:
            return render(
                "refusal", 403, reason="this console is read-only: writes need --allow-writes"
            )
        if (posted := request.method == "POST") and guards.is_cross_site(request.headers):
            return render("refusal", 403, reason="that came from another site")
        path, _, given = query.get("back", "").partition("?")
        path, back = (path, dict(parse_qsl(given))) if path in self._views else ("", {})
        title = " ".join(
            query.get(name, "") for name in ("action", "namespace", "key", "tag")
        ).strip()
        try:
            action = self._pages.action(query)
            if not (posted and action.perform):
                return render(
                    "action",
                    200 if action.perform else 409,
                    action=action,
                    back=_url(request, path, **back),
                )
            title = action.title
            outcome = action.perform()
        except ConfigError as error:
            return render("refusal", 400, reason=str(error))
        except TieredError as error:
            if not posted:
                return render("waiting", 200, failure=str(error))
            outcome = failure(error)
            outcome = outcome._replace(text=_sentence(f"{title}: {outcome.text}"))
        performed = Performed(
            time.time(), _who(request), outcome.text.replace("\n", " "), outcome.result
        )
        self._action_log.appendleft(performed)
        logger.warning("%s", printable(f"{performed.who}: {performed.result}: {performed.text}"))
        return self._page(request, path, back, performed)

    def _render(
        self,
        request: Request,
        here: str,
        query: pages.Query,
        template: str,
        code: int,
        /,
        **given: Any,
    ) -> Response:
        html = self._templates.get_template(f"{template}.html").render(
            {
                "url": partial(_url, request),
                "link": lambda **changes: _url(request, here, **{**query, **changes}),
                "query": query,
                "here": here,
                "status": self.watch.status,
                "failure": self.watch.overview.failure,
                "age": round(time.time() - self.watch.answered_at),
                "performed": None,
                "action_log": list(self._action_log),
                **given,
            }
        )
        return HTMLResponse(html, code, guards.HEADERS)


def _url(request: Request, path: str, /, **query: object) -> str:
    listed = urlencode({name: each for name, each in query.items() if each})
    return f"{quote(request.scope.get('root_path', ''))}/{path}{'?' if listed else ''}{listed}"


def _ordered(rows: list[tables.Row], query: pages.Query) -> list[tables.Row]:
    """By the column `sort`: the largest figure first, or text from A to Z."""
    title = query.get("sort", "")

    def rank(row: tables.Row) -> tuple[float, str]:
        cell = row[title]
        return -(cell.number or 0), (cell.state + cell.text + cell.namespace).casefold()

    return sorted(rows, key=rank, reverse="reverse" in query) if rows and title in rows[0] else rows


def _visible(value: object) -> object:
    """Spells out control characters. An ideographic space is ordinary text."""
    if type(value) is not str or value.isprintable():
        return value
    return "\u3000".join(map(printable, value.split("\u3000")))


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith("?") else ".")


def _asset(name: str, request: Request) -> Response:
    kind, parts = _ASSETS[name]
    content = b"".join(files("tiered._tools").joinpath(part).read_bytes() for part in parts)
    return Response(content, headers=guards.HEADERS, media_type=kind)


def _who(request: Request) -> str:
    """The user, as Starlette's authentication gives it, or else the client's address."""
    name = getattr(request.scope.get("user"), "display_name", "")
    return str(name or (request.client.host if request.client else "someone"))
