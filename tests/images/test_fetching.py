"""The guard on URLs. A fake resolver leads every name that it knows to the tests' own server."""

import asyncio
import socket
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp.abc import AbstractResolver

from backends.errors import RequestError
from backends.images import check_bytes
from gateway.chat.conversation import Image
from gateway.errors import GatewayError
from gateway.inference.images import files
from gateway.inference.images.fetching import fetch, is_public
from gateway.settings import ServerSettings
from tests.support.pictures import RED, plain


class ToLoopback(AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host == "unknown.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        found = {"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET}
        return [found | {"proto": 0, "flags": socket.AI_NUMERICHOST}]

    async def close(self):
        pass


def at(site, path, host="listed.test"):
    return f"http://{host}:{site.server_port}/{path}"


def fetched(url):
    return asyncio.run(fetch(url, ["listed.test"], lambda size, _: check_bytes(size), ToLoopback()))


def test_a_listed_host_is_fetched_through_its_redirects(site):
    assert fetched(at(site, "to/%2Fred.png", "LISTED.test")) == plain(RED)
    assert [path for path, _ in site.asked] == ["/to/%2Fred.png", "/red.png"]


@pytest.mark.parametrize("host", ["public.test", "listed.test.public.test", "127.0.0.1"])
def test_a_private_address_is_never_connected_to(site, host):
    with pytest.raises(RequestError, match=r"not public.*`image_hosts`"):
        fetched(at(site, "red.png", host))
    assert site.asked == []


def test_the_error_does_not_tell_a_private_name_from_an_unknown_one(site):
    def said(host):
        with pytest.raises(RequestError) as caught:
            fetched(at(site, "red.png", host))
        return str(caught.value)

    assert said("private.test") == said("unknown.test")


@pytest.mark.parametrize("host", ["public.test", "127.0.0.1", "listed.test@public.test"])
def test_each_redirect_is_checked(site, host):
    with pytest.raises(RequestError, match="not public"):
        fetched(at(site, "to/" + quote(at(site, "secret", host), safe="")))
    assert len(site.asked) == 1


def test_a_redirect_to_a_file_is_refused(site, tmp_path):
    (file := tmp_path / "red.png").write_bytes(plain(RED))
    with pytest.raises(RequestError, match="not http or https"):
        fetched(at(site, "to/" + quote(file.as_uri(), safe="")))


def test_a_proxy_in_the_environment_is_not_used(site, monkeypatch):
    monkeypatch.setenv("http_proxy", at(site, "", "127.0.0.1"))
    monkeypatch.delenv("no_proxy", raising=False)
    fetched(at(site, "red.png"))
    assert [path for path, _ in site.asked] == ["/red.png"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("loop", "redirected more than 5 times"),
        ("missing", "answered with 404"),
        ("huge", "over 32 MB"),
        ("endless", "over 32 MB"),
        ("to/http%3A%2F%2F%5B", "not a valid URL"),
    ],
)
def test_a_failed_fetch_says_why(site, path, words):
    with pytest.raises(RequestError, match=words):
        fetched(at(site, path))


def test_a_host_that_stalls_is_given_up(site, monkeypatch):
    monkeypatch.setattr(files, "FETCH_SECONDS", 0.05)
    attempt = SimpleNamespace(settings=ServerSettings(image_hosts=["127.0.0.1"]))
    image = Image("here", at(site, "silent", "127.0.0.1"))
    with pytest.raises(GatewayError, match=r"The image in `here` was not fetched within 0\.05 s"):
        asyncio.run(files.FileReader(attempt).read([image]))


def test_which_addresses_are_public():
    """These are only classified. Nothing connects to them."""
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.168.0.1 198.18.0.1 "
        "224.0.0.1 255.255.255.255 :: ::1 fc00::1 fe80::1 fec0::1 ff0e::1 ::10.1.2.3 "
        "::ffff:10.1.2.3 64:ff9b::10.1.2.3 64:ff9b:1::1 2002:a01:203::1 2001::1"
    )
    public = "11.1.2.3 ::ffff:11.1.2.3 64:ff9b::11.1.2.3 2a00::1"
    assert [each for each in private.split() if is_public(each)] == []
    assert all(map(is_public, public.split()))


def test_the_setting_takes_only_bare_hosts():
    assert ServerSettings(image_hosts="Files.lan, ::1").image_hosts == ["files.lan", "::1"]
    for host in ("http://files.lan", "files.lan:8080", "*"):
        with pytest.raises(ValueError, match="bare name"):
            ServerSettings(image_hosts=[host])
