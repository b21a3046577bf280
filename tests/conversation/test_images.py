"""Images in a prompt, and what a tool returns: images, and text of any length."""

import base64
import struct
import zlib

import pytest

from orca_trio import FileSystemError, Image, Notice, Ok, ToolResult
from orca_trio.adapter import ToolOutput, answer_mcp
from orca_trio.testing import CallTool, FakeBackend
from tests.agents.helpers import PNG
from tests.conversation.adapters import Driven
from tests.support import collect, result_of

# One pixel each, as Pillow writes them.
JPEG = base64.b64decode(
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAgGBgcGBQgHBwcJCQgKDBQNDAsLDBkSEw8UHRofHh0aHBwgJC4nICIsIxwcKDcp"
    "LDAxNDQ0Hyc5PTgyPC4zNDL/2wBDAQkJCQwLDBgNDRgyIRwhMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIy"
    "MjIyMjIyMjIyMjIyMjL/wAARCAABAAEDASIAAhEBAxEB/8QAFQABAQAAAAAAAAAAAAAAAAAAAAH/xAAUEAEAAAAAAAAAAAAA"
    "AAAAAAAA/8QAFAEBAAAAAAAAAAAAAAAAAAAABv/EABQRAQAAAAAAAAAAAAAAAAAAAAD/2gAMAwEAAhEDEQA/AIAUnj//2Q=="
)
GIF = base64.b64decode("R0lGODdhAQABAIEAAMNKTQAAAAAAAAAAACwAAAAAAQABAAAIBAABBAQAOw==")
WEBP = base64.b64decode("UklGRh4AAABXRUJQVlA4TBEAAAAvAAAAAAdQ4uJUo/+BiOh/AAA=")
WITH_THUMBNAIL = JPEG[:2] + b"\xff\xe1" + struct.pack(">H", len(JPEG) + 2) + JPEG + JPEG[2:]


def png_holding(pixels):
    chunk = b"IDAT" + pixels
    checksum = struct.pack(">I", zlib.crc32(chunk))
    return PNG[:33] + struct.pack(">I", len(pixels)) + chunk + checksum + PNG[-12:]


@pytest.mark.parametrize("data", [PNG, JPEG, WITH_THUMBNAIL, GIF, WEBP], ids=len)
def test_an_image_is_whole_until_it_loses_a_byte(data):
    Image.of(data).check()
    Image.of(data + b"\0 what a camera appends").check()
    for length in range(12, len(data)):
        with pytest.raises(ValueError, match="cut short or damaged"):
            Image.of(data[:length]).check()


@pytest.mark.parametrize(
    "image",
    [
        PNG[:-20],
        PNG[:45] + b"\0" + PNG[46:],
        png_holding(b"not compressed"),
        png_holding(zlib.compress(bytes(5))[:-5]),
        Image("image/jpeg", PNG),
    ],
)
async def test_a_damaged_image_fails_the_run_before_it_starts(image):
    fake = FakeBackend("seen")
    error = (await fake.run("look", images=[Image.of(GIF), image])).error
    assert (type(error), error.path, fake.calls) == (FileSystemError, "images[1]", [])


async def test_a_half_written_file_is_named(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG[:-9])
    assert (await FakeBackend("seen").run("look", images=[path])).error.path == str(path)


async def output_for(returned):
    async def drive(turn):
        outputs.append(await turn.call_tool("tool", {}))

    def tool():
        return returned

    outputs = []
    result_of(await Driven(drive).run("go", tools=[tool]))
    return outputs[0]


@pytest.mark.parametrize(
    ("returned", "text", "images"),
    [
        (PNG, "[image 1]", [PNG]),
        (Ok(Image.of(GIF)), "[image 1]", [GIF]),
        (("a", JPEG, {"b": 1}, bytearray(WEBP)), 'a\n[image 1]\n{"b":1}\n[image 2]', [JPEG, WEBP]),
        (["a", b"\xff"], '["a","/w=="]', []),
    ],
    ids=["bytes", "Image", "mixed", "none"],
)
async def test_a_tool_may_return_images(returned, text, images):
    assert await output_for(returned) == ToolOutput(text, images=tuple(map(Image.of, images)))


async def test_a_damaged_image_is_the_tools_error():
    output = await output_for(["a", PNG[:-1]])
    assert output == ToolOutput("ValueError: the image/png image is cut short or damaged", True)


async def test_a_model_that_takes_no_images_is_told_so():
    output = (await output_for(["caption", PNG])).without_images()
    assert (output.is_error, output.images) == (True, ())
    assert "takes no images" in output.text
    assert "caption" in output.text
    assert ToolOutput("text").without_images() == ToolOutput("text")


async def test_mcp_carries_images():
    async def call(name, arguments):
        return await output_for(GIF)

    answer = await answer_mcp({"id": 1, "method": "tools/call"}, [], call)
    image = {"type": "image", "data": base64.b64encode(GIF).decode(), "mimeType": "image/gif"}
    assert answer["result"]["content"] == [{"type": "text", "text": "[image 1]"}, image]


async def test_only_a_huge_result_is_cut_and_both_sides_are_told():
    def rows(count: int) -> str:
        return "<" + "é" * count + ">"

    fake = FakeBackend([CallTool("rows", {"count": n}) for n in (199_999, 200_000)])
    events, _ = await collect(fake, "go", tools=[rows])
    whole, cut = (event.output for event in events if isinstance(event, ToolResult))
    assert whole == rows(199_999)
    assert (cut[:2], cut[-2:], "bytes were left out" in cut) == ("<é", "é>", True)
    assert len(cut.encode()) <= 400_000
    notices = [event.message for event in events if isinstance(event, Notice)]
    assert notices == ["the result of rows was cut to 400,000 bytes"]
