"""Which headers of a request may say who is asking.

A proxy can put the user's name in a header of any name. So a page that does not say `public` is
kept apart by every header but the ones that are known to be anonymous.
"""

import re
from functools import lru_cache
from typing import NamedTuple

Names = tuple[bytes, ...]

# Request ids, traces and client addresses. They differ even between the requests of one user.
_is_routing = re.compile(
    rb"(.+-)?(req|request|correlation|trace|span|queue|log)-(id|num|start)"
    rb"|traceparent|tracestate|baggage|b3|sentry-trace|newrelic|x-(b3|datadog|newrelic)-.+"
    rb"|forwarded|via|cdn-loop|(.+-)?(forwarded-for|(real|client|connecting)-(ip|port))"
    rb"|cf-ray|x-amz-cf-id|cloudfront-viewer-address|x-azure-(ref|clientip|socketip)|x-vercel-id"
    rb"|x-cloud-trace-context|request-context|x-varnish|x-timer|connect-time|total-route-time"
    rb"|x-envoy-(attempt-count|expected-rq-timeout-ms|external-address|internal)"
).fullmatch
# Browsers send these for everyone. A page that depends on one names it in Vary.
_is_standard = re.compile(
    rb"accept(-(charset|encoding|language))?|user-agent|referer|dnt|priority|purpose|save-data"
    rb"|cache-control|pragma|range|if-(none-match|modified-since)|content-(length|type)"
    rb"|connection|keep-alive|te|upgrade-insecure-requests|sec-(ch-.+|fetch-.+|gpc|purpose)"
).fullmatch
_is_credential = re.compile(
    rb"cookie|auth|key|token|jwt|secret|passw|session|account|tenant|user"
).search
# Applications build URLs and CORS headers from Host, Origin and X-Forwarded-*, and often leave
# those out of Vary. The rest are the names under which proxies are known to pass the user.
_always_separates = re.compile(
    rb"^(host|origin)$|^x-forwarded-"
    rb"|^remote-|^x-auth-(request-|name|id)|authenti|user|mail|login|principal|identi|subject|claim"
    rb"|group|role|consumer|customer|account|tenant|org-?id|oidc|assertion|jwt-payload|id-token"
    rb"|client-?(cert|dn|id)|ssl-(client|cn)|^(x-)?(eppn|uid|remote-name)$"
).search


class HeaderKinds(NamedTuple):
    """A request's header names, sorted."""

    # All but the request ids, traces and client addresses.
    stable: Names
    # A request with one of these uses only pages that are public, or that name it in Vary.
    credentials: Names
    # These keep all pages apart.
    separating: Names
    # These keep apart the pages that are not public: all but credentials and the anonymous.
    unknown: Names


@lru_cache(256)  # Clients of one kind send the same names.
def kinds_of(names: Names) -> HeaderKinds:
    stable = sorted(name for name in names if not _is_routing(name))
    unusual = [name for name in stable if not _is_standard(name)]
    return HeaderKinds(
        stable=tuple(stable),
        credentials=tuple(filter(_is_credential, unusual)),
        separating=tuple(filter(_always_separates, unusual)),
        unknown=tuple(name for name in unusual if not _is_credential(name)),
    )
