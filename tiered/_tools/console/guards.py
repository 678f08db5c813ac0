"""Who may reach the console, and what a browser may do with its pages."""

from starlette.datastructures import Headers

# A browser sends a host's cookies to all of its ports, so the token is in no cookie. The page's
# script keeps it in the storage of this one origin, and sends it in this header.
TOKEN_HEADER = "x-tiered-token"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_cross_site(headers: Headers) -> bool:
    """Every browser sends one of the two with a post. Another port is another site too."""
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
