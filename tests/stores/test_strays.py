"""A saved key that the type ignores is named in a warning, and no other key is."""

import dataclasses
import json
import uuid
from typing import Any, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from orca_trio import Ok, open_snapshot_store, or_throw

from .support import MemoryStorage, State, fill, latest, store_on


@attrs.frozen
class Leaf:
    size: int = 0


@dataclasses.dataclass
class Tree:
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    named: dict[str, Leaf] = dataclasses.field(default_factory=dict)
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    extra: Any = None


class Partial(TypedDict, total=False):
    size: int


class Terse(msgspec.Struct, rename="camel", omit_defaults=True, tag=True):
    file_count: int = 0
    anything: Any = None
    leaf: Leaf = Leaf()
    raw: msgspec.Raw = msgspec.Raw(b"0")


class Model(pydantic.BaseModel, populate_by_name=True):
    size: int = pydantic.Field(0, alias="Size")
    tag: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("label", "title"))
    hidden: int = pydantic.Field(0, exclude=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def migrate(cls, data):
        return {"Size": data["length"]} if "length" in data else data

    @pydantic.computed_field
    def double(self) -> int:
        return self.size * 2


class Open(pydantic.BaseModel, extra="allow"):
    pass


@pytest.mark.parametrize(
    ("kind", "data", "strays"),
    [
        (Leaf, {"Size": 1, "size ": 2}, "$.Size, $['size ']"),
        (Leaf, {"\x1b[2J": {"inner": 1}}, r"$['\x1b[2J']"),
        (Tree, {"ID": str(uuid.UUID(int=1))}, "$.ID"),
        (
            Tree,
            {"leaves": [{}, *[{"sise": 1}] * 500, {"x": 1}]},
            "$.leaves[1].sise, $.leaves[501].x",
        ),
        (Tree, {"named": {"a": {"sise": 1}}}, "$.named.a.sise"),
        (Tree, {"named": {"a": {}}, "extra": {"b": [{"c": 1.50}]}}, None),
        (list[Partial], [{"size": 1, "sise": 2}], "$[0].sise"),
        (frozenset[Leaf], [{"size": 1}, {"size": 1, "sise": 2}], "$[1].sise"),
        (dict[uuid.UUID, Leaf], {"A" * 32: {"size": 1}}, None),
        (Leaf | State, {"count": 1, "txet": ""}, "$.txet"),
        (Terse, {"type": "Terse", "fileCount": 0, "anything": None, "raw": {"a": 1}}, None),
        (Terse, {"file_count": 1, "leaf": {"size": 0, "sise": 1}}, "$.file_count, $.leaf.sise"),
        (Model, {"size": 1, "title": "t", "hidden": 1, "double": 2}, None),
        (Model, {"length": 1}, None),
        (list[Model | Leaf], [{"Size": 1, "title": "t"}], None),
        (list[Model], [{"SIZE": 1}], "$[0].SIZE"),
        (Open, {"whatever": {"a": 1}}, None),
        (Any, {"a": {"b": 10**30}}, None),
    ],
)
async def test_only_ignored_keys_are_named(kind, data, strays, caplog):
    store = await store_on(MemoryStorage())
    or_throw(await store.save_note("n", msgspec.Raw(json.dumps(data, indent=1))))
    or_throw(await store.load_note("n", kind))
    named = [message.partition("not loaded: ")[2] for message in caplog.messages]
    assert named == ([strays] if strays else [])


async def test_the_warning_names_the_edited_file(path, caplog):
    [name] = await fill(open_snapshot_store, path, State(1, "old"))
    assert await latest(open_snapshot_store, path) == Ok(State(1, "old"))
    (file := path / f"orca-store/states/{name}.json").write_text('{"count": 1, "test": "new"}')
    assert await latest(open_snapshot_store, path) == Ok(State(1))
    [warning] = caplog.messages
    assert warning.startswith(f"{file}: the saved state")
    assert warning.endswith("$.test")


async def test_a_field_that_the_type_has_lost_is_named(open_store, path, caplog):
    await fill(open_store, path, State(1))
    assert await latest(open_store, path, Leaf) == Ok(Leaf())
    assert caplog.messages[0].endswith("$.count, $.text")
