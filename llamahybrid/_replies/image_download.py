"""Fetches an image's URL. A stranger may have written it, so only public addresses are asked."""

from __future__ import annotations

import http.client
import ipaddress
import socket
import ssl
import time
import urllib.parse

SECONDS, MOST_REDIRECTS = 30, 5


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_global


def download(url: str, most_bytes: int) -> bytes:
    """Up to so many bytes of it. Raises ValueError or OSError."""
    deadline = time.monotonic() + SECONDS
    for _ in range(MOST_REDIRECTS + 1):
        parts = urllib.parse.urlsplit(url)
        connection = _connected(parts)
        try:
            target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
            headers = {"Host": parts.netloc.rpartition("@")[2], "User-Agent": "llamahybrid"}
            connection.request("GET", urllib.parse.quote(target, "/%?=&+:,;@!$*'()"), None, headers)
            with connection.getresponse() as response:
                if response.status == http.client.OK:
                    return _body(response, most_bytes, deadline)
                if response.status // 100 != 3 or not (place := response.getheader("Location")):
                    raise ValueError(f"{parts.hostname} answers with the status {response.status}")
            url = urllib.parse.urljoin(url, place)
        except http.client.HTTPException as error:
            raise ValueError(f"the answer of {parts.hostname} is broken: {error!r}") from None
        finally:
            connection.close()
    raise ValueError(f"its URL redirects more than {MOST_REDIRECTS} times")


def _connected(url: urllib.parse.SplitResult) -> http.client.HTTPConnection:
    """To an address that was checked: a second look-up of the name could give another."""
    if url.scheme not in ("http", "https") or not (host := url.hostname):
        raise ValueError("its URL must be http or https, and name a host")
    port = url.port or (443 if url.scheme == "https" else 80)
    addresses = [str(each[4][0]) for each in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)]
    if not all(map(is_public, addresses)):
        raise ValueError(
            f"{host} is on this machine or a private network: download the image, and give its bytes"
        )
    connection = http.client.HTTPConnection(host, port)
    for address in addresses:
        try:
            connection.sock = socket.create_connection((address, port), SECONDS)
            break
        except OSError:
            if address is addresses[-1]:
                raise
    if url.scheme == "https":
        context = ssl.create_default_context()
        connection.sock = context.wrap_socket(connection.sock, server_hostname=host)
    return connection


def _body(response: http.client.HTTPResponse, most_bytes: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < most_bytes and (piece := response.read1(most_bytes - len(data))):
        data += piece
        if time.monotonic() > deadline:
            raise TimeoutError(f"its download takes more than {SECONDS} seconds")
    return bytes(data)
