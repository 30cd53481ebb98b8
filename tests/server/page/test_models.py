"""Several models, and attachments for those that take them."""

import base64
import io

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import encoders, vision, wait_until
from tests.support.page import Stage, said

pytestmark = pytest.mark.exhaustive

IMAGE_LIMITS = '--mm-processor-kwargs={"max_pixels": 50000}', '--limit-mm-per-prompt={"image": 3}'
ORIENTATION, MAKER = 0x112, 0x10F  # tags of EXIF
# Firefox hides the files of a paste event that a script has made, so they are put on a plain event.
HAND_OVER = """([type, field, name, bytes]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
  const event = Object.assign(new Event(type, {bubbles: true, cancelable: true}), {[field]: transfer});
  document.getElementById("message").dispatchEvent(event);
}"""


@pytest.fixture(scope="session")
def several(model, tiny_qwen_vl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    encoders.save_pooling_model(folder / "embedder", "bert")
    entries = {"missing": folder / "missing", "embedder": folder / "embedder", "text": model, "seeing": tiny_qwen_vl}
    lines = [f"  - {{model: {path}, served-model-name: {name}}}" for name, path in entries.items()]
    (folder / "config.yaml").write_text("\n".join(["models:", *lines]))
    with Stage(folder, model) as stage:
        stage.start("--config", folder / "config.yaml", *IMAGE_LIMITS)
        yield stage


@pytest.fixture
def tab(new_tab, several):
    tab = new_tab().open(several.url)
    tab.set(max_output_tokens=8, temperature=0)
    expect(tab.page.locator("#model option")).to_have_count(3)
    return tab


def file(name, kind, content):
    return {"name": name, "mimeType": kind, "buffer": content}


def images_in(request):
    urls = [part["image_url"] for part in said(request)[-1] if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_the_picker_offers_the_models_that_can_chat(tab):
    expect(tab.page.locator("#model option")).to_have_text(["text", "seeing", "missing (failed)"])
    assert tab.ask("Hello")["model"] == "text"
    tab.page.select_option("#model", "seeing")
    tab.reload()
    assert tab.ask("Hello")["model"] == "seeing"
    expect(tab.page.locator(".assistant footer").last).to_contain_text("seeing · ")
    tab.page.select_option("#model", "missing")
    expect(tab.notices).to_contain_text("missing")


def test_a_model_that_is_loading_says_so_and_can_be_stopped(tab, several):
    tab.page.select_option("#model", "seeing")
    httpx.post(f"{several.server.url}/api/generate", json={"model": "seeing", "keep_alive": 0}).raise_for_status()
    expect(tab.page.locator("#model option:checked")).to_have_text("seeing (not loaded)")
    several.faults.add("SIGSTOP", at="start")
    tab.send("Hello")
    expect(tab.note).to_have_text("Loading the model")
    expect(tab.page.locator("#model option:checked")).to_have_text("seeing (loading)")
    tab.page.click("#stop")
    expect(tab.note).to_contain_text("Stopped")
    stopped = wait_until(lambda: [each for each in several.server.process.children() if each.status() == "stopped"])
    with tab.page.expect_response(lambda response: response.request.method == "DELETE") as deletion:
        stopped[0].resume()
    assert deletion.value.status == 200
    expect(tab.page.locator("#model option:checked")).to_have_text("seeing")


def test_photos_are_scaled_turned_upright_and_reach_the_model(tab, several, tmp_path):
    exif = Image.Exif()
    exif.update({ORIENTATION: 6, MAKER: "A phone"})
    vision.noise(4032, 3024).save(photo := tmp_path / "photo.jpg", exif=exif)
    assert photo.stat().st_size > 6e6
    tab.page.select_option("#model", "seeing")
    tab.page.set_input_files("#files", [photo] * 3)
    request = tab.ask("What are these?")  # at once, while they are still being read
    assert [(each.size, dict(each.getexif())) for each in images_in(request)] == [((1152, 1536), {})] * 3
    reply = httpx.post(f"{several.server.url}/v1/responses", json=request | {"background": False}).json()
    wait_until(lambda: reply["output"][0]["content"][0]["text"] in [each["text"] for each in tab.stored("messages")])

    tab.page.select_option("#model", "text")
    assert said(tab.ask("And now?"))[0][0] == {"type": "input_text", "text": "[Image: photo.jpg]"}


def test_images_are_dropped_pasted_and_removed(tab):
    tab.page.select_option("#model", "seeing")
    pictures = [vision.noise(64, 48, seed) for seed in range(3)]
    ways = [("drop", "dataTransfer"), ("drop", "dataTransfer"), ("paste", "clipboardData")]
    for number, (way, picture) in enumerate(zip(ways, pictures, strict=True)):
        tab.page.evaluate(HAND_OVER, [*way, f"{number}.png", list(vision.saved(picture))])
    expect(tab.page.locator("#attached img")).to_have_count(3)
    tab.button("Remove 1.png").click()
    expect(tab.input).to_be_focused()
    assert [each.convert("RGB").tobytes() for each in images_in(tab.ask(""))] == [
        each.tobytes() for each in pictures[::2]
    ]


def test_a_file_that_cannot_be_used_is_named_in_view(tab):
    image = file("a.png", "image/png", vision.saved(vision.noise(64, 48)))
    for model, given, cause in (
        ("text", image, "text takes no images"),
        ("seeing", file("b.heic", "image/heic", b"no image"), "b.heic is not an image"),
        ("seeing", file("c.pdf", "application/pdf", b"%PDF-1.7"), "c.pdf cannot be attached"),
        ("seeing", file("d.zip", "application/zip", b"PK\xff\x00"), "d.zip cannot be attached"),
    ):
        tab.page.select_option("#model", model)
        tab.page.set_input_files("#files", given)
        expect(tab.notices).to_contain_text(cause)
        expect(tab.notices).to_be_in_viewport(ratio=1)
    expect(tab.page.locator("#attached")).to_be_empty()

    tab.input.fill("Sent before its file turns out to be broken")
    tab.page.evaluate(f"it => {{ ({HAND_OVER})(it); send.click(); }}", ["drop", "dataTransfer", "e.png", [0]])
    expect(tab.notices).to_contain_text("e.png is not an image")
    expect(tab.input).not_to_be_empty()

    tab.page.set_input_files("#files", image)
    expect(tab.notices).to_be_empty()
    tab.page.select_option("#model", "text")
    tab.send("What is this?")
    expect(tab.notices).to_contain_text("Remove them, or choose another model")

    tab.page.select_option("#model", "seeing")
    tab.page.set_input_files("#files", [image] * 3)
    tab.ask("And these, which only the server refuses?")
    expect(tab.note).to_contain_text("The prompt has 4 images")
    expect(tab.note).to_be_in_viewport()
    assert said(tab.ask("Never mind")) == ["Never mind"]
