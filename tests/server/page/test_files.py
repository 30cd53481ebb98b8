"""What the server gives the page, without a browser."""

import re

import httpx
import pytest

pytestmark = pytest.mark.slow


def test_each_file_that_the_page_names_is_served_under_the_csp(server):
    waiting, seen = [httpx.URL(f"{server.url}/")], set()
    with httpx.Client() as client:
        while waiting:
            seen.add(url := waiting.pop())
            reply = client.get(url).raise_for_status()
            assert reply.headers["content-security-policy"].startswith("default-src 'self'; img-src 'self' data:;")
            names = re.findall(r'(?:src|href)="(page/.*?)"|^import .*"(\..*)";$', reply.text, re.MULTILINE)
            waiting += {url.join("".join(name)) for name in names} - seen
    assert "/page/vendor/dompurify.js" in {url.path for url in seen}


@pytest.mark.parametrize("path", ["/page/", "/page/__init__.py", "/page/%2e%2e/app.py", "/page/vendor"])
def test_no_other_file_is_served(server, path):
    assert httpx.get(server.url + path).status_code == 404


def test_a_model_says_which_inputs_it_takes(server):
    assert httpx.get(f"{server.url}/v1/models/tiny").json()["input_modalities"] == ["text"]
