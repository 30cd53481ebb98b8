import httpx
import openai
import pytest

from benchmarks.launch import launch
from outlast import SamplingParams
from tests.support.vision import data_url, noise, saved
from tests.support.web import serving

pytestmark = pytest.mark.slow

IMAGE, OPTIONS = noise(200, 150), {"max_pixels": 12544}
PNG = saved(IMAGE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def client(tiny_qwen_vl, folder):
    flags = [f"--allowed-local-media-path={folder}", "--allow-private-media-urls", "--limit-mm-per-prompt=image=2"]
    flags += ["--mm-processor-kwargs.max_pixels=12544", "--max-waiting-bytes=1M"]
    with (
        launch(tiny_qwen_vl, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as connected,
    ):
        yield connected


def messages(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is <|image_pad|>?"}]}]


def test_each_kind_of_url_gives_the_python_apis_answer(client, seeing, folder):
    params = SamplingParams(temperature=0, max_tokens=9)
    [expected] = seeing.chat(messages(data_url(PNG)), params, mm_processor_kwargs=OPTIONS)
    (folder / "image.jpg").write_bytes(PNG)
    with serving(lambda request: (200, {}, PNG)) as site:
        for url in (data_url(PNG, "image/jpeg"), f"{site}/image", (folder / "image.jpg").as_uri()):
            reply = client.chat.completions.create(model="", messages=messages(url), temperature=0, max_tokens=9)
            assert reply.choices[0].message.content == expected.outputs[0].text
            assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    counted = httpx.post(str(client.base_url.join("/tokenize")), json={"messages": messages(data_url(PNG))})
    assert counted.json()["tokens"] == expected.prompt_token_ids


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (messages(data_url(PNG[:500])), "cut short"),
        (messages(data_url(b"hello")), "is not a JPEG"),
        (messages(*[data_url(PNG)] * 3), "limit_mm_per_prompt allows 2"),
        (messages("/etc/hostname"), "needs a URL"),
        (messages(7), "image_url must be"),
        ([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}], "video_url"),
        ([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}], "input_audio"),
    ],
)
def test_a_bad_image_gets_400_before_any_event(client, given, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(model="", messages=given, stream=True)


def test_fetched_bytes_count_as_part_of_the_request(client):
    with serving(lambda request: (200, {}, PNG + bytes(600_000))) as site:
        with pytest.raises(openai.BadRequestError, match="images are larger than the limit"):
            client.chat.completions.create(model="", messages=messages(site, site))
        for _ in range(3):
            assert client.chat.completions.create(model="", messages=messages(site), max_tokens=1).choices
