import base64
import io
from pathlib import Path

from PIL import Image

from outlast.cli.chat.attachments import find_images
from tests.support.terminal import answer
from tests.support.vision import noise, saved


def test_paths_as_they_are_typed_and_dragged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cat.png", "my cat.JPG", "Ada's cat.png", "notes"):
        (tmp_path / name).write_text(name)
    (tmp_path / "scan").write_bytes(saved(noise(2, 2)))
    lines = {
        "This (cat.png) and `my cat.JPG`": (["cat.png", "my cat.JPG"], "This () and"),
        f"file://{tmp_path}/my%20cat.JPG": (["my cat.JPG"], ""),
        "What is ./notes for?": ([], "What is ./notes for?"),
        "cat.png": (["cat.png"], ""),
        "my cat.JPG": (["my cat.JPG"], ""),
        "What's in cat.png?": (["cat.png"], "What's in ?"),
        f"'{tmp_path}/my cat.JPG' isn't \"cat.png\"": (["my cat.JPG", "cat.png"], "isn't"),
        r"my\ cat.JPG or 'Ada'\''s cat.png'": (["my cat.JPG", "Ada's cat.png"], "or"),
        "Look at ./scan": (["scan"], "Look at"),
    }
    for line, expected in lines.items():
        found = find_images(line)
        assert ([path.name for path in found.images], found.text) == expected
    assert find_images("Read my notes on a://b/c.png") == ("Read my notes on a://b/c.png", [], ["a://b/c.png"])


def image_in(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def test_images_go_with_the_next_message_and_a_large_one_is_scaled(script, piped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script.capabilities.append("vision")
    Path("a cat.png").write_bytes(cat := saved(noise(4, 4)))
    Path("photo.bmp").write_bytes(saved(noise(4096, 256), "BMP"))
    Path("broken.png").write_bytes(cat[:40])
    lines = ["/image broken.png", "/image no.png", "/image a cat.png", "Which?", "photo.bmp", "/image 'a cat.png' Hm?"]
    _, said = piped(lines, "--url", script.url)
    assert "damaged" in said
    assert "'no.png' does not exist" in said
    first, _, second, _, third = script.conversation
    assert [image_in(first[0]), first[1]["text"], second[1]["text"]] == [cat, "Which?", "Describe this image."]
    assert Image.open(io.BytesIO(image_in(second[0]))).size == (2048, 128)
    assert [image_in(third[0]), third[1]["text"]] == [cat, "Hm?"]


def test_a_model_without_vision_gets_a_path_as_text(script, piped, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(noise(4, 4)))
    _, said = piped([f"/image {path}", f"{path} is a file"], "--url", script.url)
    assert "first takes text only" in said
    assert script.conversation == [f"{path} is a file"]


def test_a_chat_with_images_goes_on_with_a_model_without_vision(script, piped, tmp_path):
    def losing_vision():
        script.capabilities.remove("vision")
        yield from answer("A cat.")

    (path := tmp_path / "cat.png").write_bytes(saved(noise(4, 4)))
    script.capabilities.append("vision")
    script.replies = [losing_vision()]
    _, said = piped([f"{path} Who?", "/model first", "Sure?"], "--url", script.url)
    assert said == "first takes text only, so it will not see the images.\n"
    assert script.conversation == ["Who?", "A cat.", "Sure?"]
