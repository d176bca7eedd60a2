"""Serves the page as one document, with its style and scripts inside it."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse


def build_router() -> APIRouter:
    """`GET /`. The page is the same on every server and holds no data, so it needs no key; what it fetches does."""
    router = APIRouter()
    html = _document()
    headers = {
        "Content-Security-Policy": _policy(html),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }

    @router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    return router


def _document() -> str:
    def read(name: str) -> str:
        return files("jaxserve.api.page").joinpath(name).read_text(encoding="utf-8")

    html = read("index.html")
    html = re.sub(r'<link rel="stylesheet" href="(.+?)">', lambda tag: f"<style>{read(tag[1])}</style>", html)
    return re.sub(r'<script src="(.+?)">', lambda tag: f"<script>{read(tag[1])}", html)


def _policy(html: str) -> str:
    """Only the page's own scripts and style run, it talks to this server alone, and no string can become markup."""

    def allowed(tag: str) -> str:
        blocks = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL)
        digests = [base64.b64encode(hashlib.sha256(block.encode()).digest()).decode() for block in blocks]
        return " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"

    return (
        f"default-src 'none'; script-src {allowed('script')}; style-src {allowed('style')}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
