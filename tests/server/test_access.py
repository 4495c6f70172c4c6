"""A web page cannot use a server on this machine, and the user's own programs can."""

import pytest
from support import protocols
from support.processes import exchange, send

from llamahybrid._native import lib
from llamahybrid._native.library import text

FOREIGN_ORIGINS = """
https://foreign.example http://foreign.example:9931 null http://localhost.foreign.example
http://127.0.0.1.foreign.example https://notlocalhost http://192.0.2.1 chrome-extension://abc
HTTPS://FOREIGN.EXAMPLE
"""
LOCAL_ORIGINS = """
http://localhost:3000 https://localhost http://127.0.0.1:5173 http://[::1]:8080 http://tauri.localhost
tauri://localhost app://obsidian.md vscode-webview://1a2b vscode-file://vscode-app file://
"""
FOREIGN_HOSTS = "foreign.example foreign.example:9931 127.0.0.1.foreign.example localhost.example"
LOCAL_HOSTS = "localhost LOCALHOST:9931 127.0.0.1:1 [::1]:9931 0.0.0.0:80 host.docker.internal:9931"
ALLOWED = "https://mine.example, proxy.example"
HELLO = protocols.body_of(protocols.request("chat", "emoji"))


@pytest.fixture(params=["scripted", "stock"])
def url(request):
    return request.getfixturevalue(request.param)


def test_a_foreign_page_is_refused(url):
    headers = [("Origin", each) for each in FOREIGN_ORIGINS.split()]
    for name, value in headers + [("Host", each) for each in FOREIGN_HOSTS.split()]:
        for method, route in [
            ("POST", "chat/completions"),
            ("OPTIONS", "completions"),
            ("GET", "models"),
        ]:
            body = HELLO if method == "POST" else None
            with send(url, f"v1/{route}", body, {name: value}, method) as reply:
                said = reply.read().decode()
                assert reply.status == 403 and value in said and "--cors" in said, (value, said)
                assert "Access-Control-Allow-Origin" not in reply.headers
    rebound = {"Host": "foreign.example:9931", "Origin": "http://foreign.example:9931"}
    assert exchange(url, "v1/models", headers=rebound)[0] == 403


def test_local_pages_and_apps_are_answered(url):
    for origin in LOCAL_ORIGINS.split():
        asks = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        for method, body in [("OPTIONS", None), ("POST", HELLO)]:
            with send(url, "v1/chat/completions", body, asks, method) as reply:
                assert reply.status == 200, origin
                assert reply.headers["Access-Control-Allow-Origin"] in (origin, "*")
    for host in LOCAL_HOSTS.split():
        assert exchange(url, "v1/models", headers={"Host": host})[0] == 200, host


@pytest.mark.parametrize(
    ("host", "origin", "address", "allowed", "refused"),
    [
        ("localhost", "https://mine.example", "127.0.0.1", ALLOWED, None),
        ("localhost", "https://mine.example", "::1", "https://MINE.example:443/", None),
        ("localhost", "http://mine.example", "127.0.0.1", ALLOWED, "Origin"),
        ("localhost", "https://mine.example:8443", "127.0.0.1", ALLOWED, "Origin"),
        ("proxy.example:8080", "http://proxy.example:8080", "127.0.0.1", ALLOWED, None),
        ("foreign.example", "", "::ffff:127.0.0.1", ALLOWED, "Host"),
        ("foreign.example", "", "::1", "", "Host"),
        ("foreign.example", "https://foreign.example", "127.0.0.1", "*", None),
        ("localhost", "null", "127.0.0.1", "null", None),
        ("desktop:9931", "http://desktop:3000", "192.0.2.1", "0.0.0.0", None),
        ("desktop:9931", "https://foreign.example", "192.0.2.1", "0.0.0.0", "Origin"),
    ],
)
def test_the_rule(host, origin, address, allowed, refused):
    found = lib.lh_foreign_header(*map(str.encode, (host, origin, address, allowed)))
    assert (text(found) if found else None) == refused


@pytest.mark.extended
def test_the_user_can_allow_an_origin_or_a_name(serve, serve_stock, chain):
    for server in (
        serve(chain, "--cors-origins", ALLOWED),
        serve_stock(chain, "--cors_origins", ALLOWED),
    ):
        with server as url:
            for name, value, status in [
                ("Origin", "https://mine.example", 200),
                ("Host", "proxy.example", 200),
                ("Origin", "http://localhost:3000", 200),
                ("Origin", "https://foreign.example", 403),
                ("Host", "foreign.example", 403),
            ]:
                assert exchange(url, "v1/models", headers={name: value})[0] == status, value


@pytest.mark.extended
@pytest.mark.parametrize("flags", [("--cors-origins", "localhost"), ("--tools", "read_file")])
def test_llama_cpps_stricter_rule_stays(flags, serve, chain):
    with serve(chain, *flags) as url:
        assert exchange(url, "v1/models", headers={"Origin": url})[0] == 200
        assert exchange(url, "v1/models", headers={"Origin": "http://localhost:3000"})[0] == 403
