"""Rich types, images and long texts, in tools and schemas, as the model really gets them."""

import base64
import dataclasses
import datetime as dt
import decimal
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest
from pydantic import Field

import orca_trio
from orca_trio import Image, Notice, ToolResult
from orca_trio.testing import Answer, CallTool, Say, ScriptedModel
from tests.agents.helpers import PNG, alt_model, turns
from tests.support import collect, result_of

pytestmark = pytest.mark.agents


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Folder:
    path: Path
    inside: "list[Folder]"


class Person(pydantic.BaseModel):
    name: str


class Fixed(pydantic.BaseModel):
    owner: Person = Field(description="Who broke it.")
    lines: tuple[int, str]
    at: dt.time


@dataclasses.dataclass
class GaveUp:
    tried: Folder
    level: Level
    cost: Annotated[decimal.Decimal, Field(gt=0)]
    tags: set[str]


FOLDER = {"path": "a", "inside": [{"path": "b", "inside": []}]}
FOLDER_VALUE = Folder(Path("a"), [Folder(Path("b"), [])])


def offered(request, name):
    tools = [each for tool in request.body["tools"] for each in tool.get("tools", [tool])]
    return next(tool for tool in tools if tool.get("name", "").endswith(name))


def schema_of(tool):
    return tool.get("input_schema") or tool["parameters"]


def results(events):
    return [event for event in events if isinstance(event, ToolResult)]


def images_in(part):
    """The data of each image block in a request, in either API's form."""
    if isinstance(part, dict) and part.get("type") == "image":
        return [base64.b64decode(part["source"]["data"])]
    if isinstance(part, dict) and part.get("type") == "input_image":
        return [base64.b64decode(part["image_url"].partition(",")[2])]
    inside = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return [image for each in inside for image in images_in(each)]


def screenshot() -> list[str | bytes | Image]:
    """Show the page."""
    return ["The login page:", PNG, Image.of(PNG)]


def rows(count: int, width: int) -> str:
    return "".join(f"{'x' * width} end of row\n" for _ in range(count))


rows.__doc__ = "A rule. " * 1000 + "The last rule."


async def test_tools(agent, model, name):
    def plan(
        days: Annotated[int, Field(ge=3737, description="The age.")],
        target: Folder | Person,
        to: tuple[int, str],
        level: Level,
        when: tuple[dt.datetime, dt.time, dt.timedelta],
        id: uuid.UUID,
        batch: int = Field(10, le=100),
    ) -> Folder | Person:
        calls.append((days, target, to, level, when, id, batch))
        return target

    calls, when = [], ["2024-02-29T12:00:00", "12:30:00", "PT5S"]
    good = {"days": 4000, "target": FOLDER, "to": [1, "2"], "level": 2, "when": when}
    good["id"] = str(uuid.UUID(int=1))
    prompt = model.prompt(
        CallTool("plan", good),
        CallTool("plan", {**good, "days": 1}),
        CallTool("screenshot"),
        CallTool("rows", {"count": 3000, "width": 120}),
        Say("done"),
    )
    events, outcome = await collect(agent, prompt, tools=[plan, screenshot, rows])
    result_of(outcome)
    planned, refused, pictured, listed = results(events)
    request = turns(model)[-1]

    times = (dt.datetime(2024, 2, 29, 12), dt.time(12, 30), dt.timedelta(seconds=5))
    assert calls == [(4000, FOLDER_VALUE, (1, "2"), Level.HIGH, times, uuid.UUID(int=1), 10)]
    assert json.loads(planned.output) == FOLDER
    assert (refused.is_error, "3737" in refused.output) == (True, True)
    jsonschema.validate(good, schema_of(tool := offered(request, "plan")))
    assert [word for word in ("3737", "The age.", "date-time") if word not in str(tool)] == []

    assert (pictured.is_error, images_in(request.body)) == (False, [PNG, PNG])
    assert "The login page:\n[image 1]\n[image 2]" in request.text

    assert rows.__doc__ in offered(request, "rows")["description"]
    seen = request.text.count("end of row")
    told = any("result of rows" in event.message for event in events if isinstance(event, Notice))
    assert listed.output.count("end of row") == seen
    assert (seen == 3000, told) == ((False, True) if name == "opencode" else (True, False))

    if name == "codex":  # it serves the tools that a thread did not begin with in another way
        began = result_of(await agent.run(model.prompt(Say("hi")))).session_id
        again = model.prompt(CallTool("screenshot"), CallTool("rows", {"count": 3000, "width": 99}))
        result_of(await agent.run(again, tools=[plan, screenshot, rows], resume=began))
        request = turns(model)[-1]
        assert (images_in(request.body), request.text.count("end of row")) == ([PNG, PNG], 3000)
        assert "3737" in str(offered(request, "plan"))


async def test_answers(agent, model, name):
    def keyed(key):
        return {"properties": {key: {"type": "integer"}}, "required": [key]}

    tree = {"type": "array", "items": {"anyOf": [{"type": "string"}, {"$ref": "#"}]}}
    fixed = {"owner": {"name": "a"}, "lines": [1, "2"], "at": "12:30:00"}
    gave_up = {"tried": FOLDER, "level": 1, "cost": "0.10", "tags": ["a"]}
    both = [Fixed(**fixed), GaveUp(FOLDER_VALUE, Level.LOW, decimal.Decimal("0.10"), {"a"})]
    cases = [
        ({"type": "object", "oneOf": [keyed("a"), keyed("b")]}, {"b": 1}, {"b": 1}),
        (tree, ["a", ["b"]], ["a", ["b"]]),
        (Fixed | GaveUp | list[Fixed | GaveUp], [fixed, gave_up], both),
    ]
    async with agent.warm() as warm:
        for schema, written, meant in cases:
            before = len(turns(model))
            outcome = await warm.run(model.prompt(Answer(written)), schema=schema)
            assert result_of(outcome).structured == meant
            [request] = turns(model)[before:]
            if name == "opencode":  # which has it in the system prompt
                continue
            if name == "codex":
                sent = request.body["text"]["format"]["schema"]
            else:
                sent = schema_of(offered(request, "StructuredOutput"))
            assert not sent.keys() & {"anyOf", "oneOf"}
            jsonschema.validate({"value": written}, sent)
            assert not jsonschema.Draft202012Validator(sent).is_valid({"value": 1})
    assert "Who broke it." in json.dumps(request.body)


def _blind_codex(document):
    document["models"][1]["input_modalities"] = ["text"]


def _blind_opencode(document):
    document["provider"]["scripted"]["models"]["scripted-alt"]["modalities"]["input"] = ["text"]


def _blind_pi(document):
    document["providers"]["scripted"]["models"][1]["input"] = ["text"]


BLINDING = {
    "codex": (".codex/scripted-models.json", _blind_codex),
    "opencode": (".config/opencode/opencode.json", _blind_opencode),
    "pi": (".pi/agent/models.json", _blind_pi),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in BLINDING])
async def test_an_image_for_a_model_that_takes_none_is_the_tools_error(name):
    async with ScriptedModel() as model:
        file, blind = BLINDING[name]
        blind(document := json.loads((model.home / file).read_text()))
        (model.home / file).write_text(json.dumps(document))
        agent = getattr(orca_trio, name)(**model.options, model=alt_model(name))
        prompt = model.prompt(CallTool("screenshot"), Say("done"))
        events, outcome = await collect(agent, prompt, tools=[screenshot])
    result_of(outcome)
    [result] = results(events)
    assert (result.is_error, "takes no images" in result.output) == (True, True)
    assert "takes no images" in turns(model)[-1].text
    assert images_in(turns(model)[-1].body) == []
