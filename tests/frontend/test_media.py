"""Every connection here goes to a server of the test's own on loopback, and every name to a mock resolver."""

import itertools
import ssl
import time

import pytest
import trustme

from outlast.frontend.images import fetching
from outlast.frontend.images.fetching import is_public
from outlast.frontend.images.media import Media
from tests.support.vision import data_url
from tests.support.web import serving

BODY = bytes(range(256))
NAMES = {"images.test": ["127.0.0.1"], "inner.test": ["127.0.0.2"], "both.test": ["127.0.0.1", "127.0.0.2"]}


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    asked = []

    async def resolve(host, port):
        asked.append(host)
        return NAMES[host]

    monkeypatch.setattr(fetching, "resolve_host", resolve)
    return asked


def drip():
    while True:
        time.sleep(0.05)
        yield b"x"


def answer(request):
    return {
        "/cat": (200, {"Content-Type": "text/plain"}, BODY),
        "/host": (200, {}, request.headers["Host"].encode()),
        "/moved": (302, {"Location": "/cat"}, b""),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/inward": (302, {"Location": f"http://inner.test:{request.server.server_port}/cat"}, b""),
        "/to-file": (302, {"Location": "file:///nothing"}, b""),
        "/claims-much": (200, {"Content-Length": 10**10}, [b"x"]),
        "/endless": (200, {}, itertools.repeat(bytes(1 << 20))),
        "/slow": (200, {}, drip()),
    }.get(request.path, (404, {}, b""))


@pytest.fixture
def site(monkeypatch):
    """127.0.0.1 stands in for a public address, and 127.0.0.2 for a private one."""
    monkeypatch.setattr(fetching, "is_public", lambda address: address == "127.0.0.1")
    with serving(answer) as url:
        yield url.replace("127.0.0.1", "images.test")


def read(url, **settings):
    return Media(**settings).read_all_now([url])[0]


def test_which_addresses_are_public():
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
    ]
    private += [
        "::1",
        "::",
        "fe80::1",
        "fc00::1",
        "fec0::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "::a00:1",
    ]
    assert [address for address in private if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


def test_loopback_needs_the_operators_permission():
    with serving(answer) as url:
        url = url.replace("127.0.0.1", "images.test") + "/cat"
        with pytest.raises(ValueError, match="private address"):
            read(url)
        assert read(url, allows_private=True) == BODY


def test_a_name_is_resolved_once_for_each_hop_and_kept_as_the_host(site, lookups):
    assert (read(f"{site}/moved"), lookups) == (BODY, ["images.test"] * 2)
    assert read(f"{site}/host").decode() == site.removeprefix("http://")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/inward", "inner.test.*private address"),
        ("/to-file", "no valid http or https URL"),
        ("/loop", "redirects more than 5 times"),
        ("/gone", "answered 404"),
        ("/claims-much", "larger than the limit"),
        ("/endless", "larger than the limit"),
    ],
)
def test_fetches_are_bounded(site, path, message):
    with pytest.raises(ValueError, match=message):
        read(site + path)


def test_a_server_that_keeps_dripping_is_cut_off(site):
    with pytest.raises(ValueError, match=r"took longer than 0\.3 s"):
        read(f"{site}/slow", timeout_s=0.3)


def test_one_private_address_among_several_and_other_domains(site):
    with pytest.raises(ValueError, match="private address"):
        read(site.replace("images", "both") + "/cat")
    with pytest.raises(ValueError, match="not in allowed_media_domains"):
        read(f"{site}/inward", domains=("images.test",), allows_private=True)


def test_https_checks_the_certificate_against_the_name(monkeypatch):
    authority, theirs, ours = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("images.test").configure_cert(theirs)
    authority.configure_trust(ours)
    monkeypatch.setattr(fetching, "_tls", lambda: ours)
    monkeypatch.setitem(NAMES, "other.test", ["127.0.0.1"])
    with serving(answer, theirs) as url:
        assert read(url.replace("127.0.0.1", "images.test") + "/cat", allows_private=True) == BODY
        with pytest.raises(ValueError, match="certificate"):
            read(url.replace("127.0.0.1", "other.test") + "/cat", allows_private=True)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (inside := allowed / "my cat.png").write_bytes(BODY)
    (outside := tmp_path / "allowed-not.png").write_bytes(BODY)
    (allowed / "link.png").symlink_to(outside)
    assert read(inside.as_uri(), local_folder=allowed) == BODY
    with pytest.raises(ValueError, match="only under allowed_local_media_path"):
        read(inside.as_uri())
    for url in (outside.as_uri(), f"{allowed.as_uri()}/../allowed-not.png", f"{allowed.as_uri()}/link.png"):
        with pytest.raises(ValueError, match="is outside"):
            read(url, local_folder=allowed)


def test_data_urls_as_clients_write_them():
    url = data_url(BODY)
    head, payload = url.split(",")
    forms = [
        url,
        url.rstrip("="),
        f"{head},{payload[:40]}\n{payload[40:]}",
        url.replace("+", "%2B"),
        data_url(BODY, ""),
    ]
    assert set(map(read, forms)) == {BODY}
    for bad, message in [
        (data_url(BODY, "video/mp4"), "video or audio"),
        (f"{head},A", "base64"),
        ("cat.png", "needs a URL"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(bad)
