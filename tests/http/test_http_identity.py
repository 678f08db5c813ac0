"""A page that was made for one user never reaches another, whatever header named the user."""

import pytest
from http_site import PUBLIC, Site
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

import tiered

pytestmark = pytest.mark.anyio

FOR_BROWSERS = {"cache-control": "max-age=60"}
FROM_PROXIES = [
    "x-forwarded-email",
    "x-forwarded-groups",
    "x-forwarded-client-cert",
    "x-auth-request-email",
    "remote-name",
    "x-amzn-oidc-identity",
    "x-goog-authenticated-user-id",
    "x-goog-iap-jwt-assertion",
    "x-ms-client-principal",
    "cf-access-authenticated-user-email",
    "x-pomerium-claim-name",
    "x-consumer-id",
    "ssl-client-subject-dn",
    "oidc_claim_sub",
    "tailscale-user-login",
    "eppn",
    "x-authentik-uid",
    "x-amzn-mtls-clientcert",
    "x-ms-token-aad-id-token",
    "x-jwt-payload",
    "x-scope-orgid",
]


async def pages_for(site, name, headers, values=("ann", "bob", None, "ann")):
    async def view(request, number):
        return Response(request.headers.get(name, "nobody"), headers=headers)

    site.view = view
    return [await site.text(headers={name: who} if who else {}) for who in values]


@pytest.mark.parametrize("headers", [FOR_BROWSERS, PUBLIC], ids=["max-age", "public"])
@pytest.mark.parametrize("name", FROM_PROXIES)
async def test_what_proxies_call_the_user_keeps_all_pages_apart(site, name, headers):
    assert await pages_for(site, name, headers) == ["ann", "bob", "nobody", "ann"]


@given(name=st.from_regex(r"(x-)?[a-z]{5,9}([-_][a-z]{1,6})?", fullmatch=True))
async def test_any_unknown_header_keeps_apart_the_pages_that_are_not_public(name):
    async with tiered.Cache("memory://") as cache:
        site = Site(cache.namespace("pages"))
        assert await pages_for(site, name, FOR_BROWSERS) == ["ann", "bob", "nobody", "ann"]


async def test_so_does_an_extension_of_forwarded(site):
    values = ["for=a;who=ann", "for=a;who=bob", "for=b;who=ann"]
    assert await pages_for(site, "forwarded", PUBLIC, values) == [*values[:2], values[0]]


@pytest.mark.parametrize(
    "name",
    ["user-agent", "referer", "x-forwarded-for", "x-request-id", "traceparent", "x-amzn-trace-id"],
)
async def test_anonymous_headers_do_not(site, name):
    assert await pages_for(site, name, FOR_BROWSERS) == ["ann"] * 4


async def test_an_unknown_header_is_named_in_the_log_and_public_overrules_it(site, caplog):
    await pages_for(site, "x-nonce", FOR_BROWSERS)
    assert "unless it says public: x-nonce" in caplog.text
    site.pages.clear()
    assert await pages_for(site, "x-nonce", PUBLIC) == ["ann"] * 4
