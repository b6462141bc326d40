"""Fetches an image from the web, and never from the server's own network unless it is told to."""

import socket
from collections.abc import Callable, Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from backends.errors import RequestError

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": "hearthgate",
    "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_NAT64, _IPV6_INTERNET = ip_network("64:ff9b::/96"), ip_network("2000::/3")
# Azure serves its machines their own secrets at this address, which is outside the private ranges.
_AZURE_PLATFORM = IPv4Address("168.63.129.16")


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        return address in _IPV6_INTERNET and address.is_global
    return address.is_global and not address.is_multicast and address != _AZURE_PLATFORM


async def fetch(
    url: str,
    trusted_hosts: Collection[str],
    check_size: Callable[[int, int], None],
    resolver: AbstractResolver | None = None,
) -> bytes:
    """`check_size` hears the size so far and what was just added, and may raise.

    Errors are worded to follow the image's name.
    """
    try:
        address = URL(url)
        for _ in range(MAX_REDIRECTS + 1):
            if address.scheme not in ("http", "https") or not address.raw_host:
                raise RequestError("leads to an address that is not http or https")
            is_trusted = address.raw_host.lower() in trusted_hosts
            answer = await _get(address, is_trusted, check_size, resolver)
            if isinstance(answer, bytes):
                return answer
            address = address.join(answer)
    except aiohttp.ClientConnectorCertificateError:
        raise RequestError("cannot be fetched, as its host's certificate is not valid") from None
    except (aiohttp.ClientError, OSError):
        raise RequestError("cannot be fetched, as its host gave no whole answer") from None
    except ValueError:
        raise RequestError("leads to an address that is not a valid URL") from None
    raise RequestError(f"is redirected more than {MAX_REDIRECTS} times")


async def _get(
    address: URL,
    is_trusted: bool,
    check_size: Callable[[int, int], None],
    resolver: AbstractResolver | None,
) -> bytes | URL:
    """The file, or where it has moved to."""
    refused: list[str] = []

    # This sees the very address that is connected to, whatever the name resolved to before.
    def open_socket(found: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, (peer, *_) = found
        if not (is_trusted or is_public(peer)):
            refused.append(peer)
            raise PermissionError
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=open_socket)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as client,
            client.get(address, headers=_HEADERS, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return URL(response.headers["Location"])
            return await _read(response, check_size)
    except aiohttp.ClientConnectorError as error:
        # One message for both, or a caller could learn which names the server's network has.
        is_unknown = isinstance(error, aiohttp.ClientConnectorDNSError) and not is_trusted
        if not (refused or is_unknown):
            raise
        advice = "Send the image itself, or have its host listed in `image_hosts`"
        raise RequestError(f"is at a host that is unknown or not public. {advice}") from None


async def _read(response: aiohttp.ClientResponse, check_size: Callable[[int, int], None]) -> bytes:
    if response.status != 200:
        raise RequestError(f"cannot be fetched, as its host answered with {response.status}")
    check_size(response.content_length or 0, 0)
    data = bytearray()
    async for part in response.content.iter_any():
        data += part
        check_size(len(data), len(part))
    return bytes(data)
