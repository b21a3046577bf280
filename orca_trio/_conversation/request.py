"""What a caller asked for, checked at the call and resolved when the run starts."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from .._tasks import in_thread
from .._values.ambient import ambient_options, merge_options, resolve_directory
from .._values.errors import FileSystemError
from .._values.images import Image
from .._values.schemas import Schema
from .options import RunOptions, parse_text
from .signal import AbortSignal

_TAKEN_AS_GIVEN = attrs.fields_dict(RunOptions).keys() - {"cwd", "images"}


def _prompt(value: object) -> str:
    return parse_text("prompt", value)


def _schema(value: object) -> Schema | None:
    return None if value is None else Schema.of(value)


@attrs.frozen
class Request:
    """One call of `run`, `autonomous`, `interactive` or `start_soon`."""

    prompt: str = attrs.field(converter=_prompt)
    schema: Schema | None = attrs.field(converter=_schema)
    given: Mapping[str, Any] = attrs.field(repr=False)
    """Parsed options and handlers, merged from the backend's, the session's and the call's."""

    @property
    def signal(self) -> AbortSignal | None:
        """The caller's own signal."""
        return self.given.get("signal")

    def resolve(self) -> RunOptions:
        """The options as an adapter sees them, but for the images."""
        return resolve_options(self.given, schema=self.schema)

    async def load_images(self) -> tuple[Image, ...]:
        """Read those that were given as paths, and check all. Raises `FileSystemError`."""
        images = enumerate(self.given.get("images", ()))
        return tuple([await _load(index, image) for index, image in images])


def resolve_options(given: Mapping[str, Any], **others: Any) -> RunOptions:
    """Fill in the flow's options, and the defaults. `others` are fields to set outright."""
    given = merge_options(ambient_options(), given)
    plain = {name: value for name, value in given.items() if name in _TAKEN_AS_GIVEN}
    return RunOptions(
        cwd=resolve_directory(given.get("cwd")),
        approvals="on_approval" in given,
        questions="on_question" in given,
        **(plain | others),
    )


async def _load(index: int, given: Image | str) -> Image:
    source = given if isinstance(given, Image) else resolve_directory() / given
    place = f"images[{index}]" if isinstance(source, Image) else str(source)
    try:
        return await in_thread(_whole_image, source, abandon_on_cancel=True)
    except OSError as error:
        raise FileSystemError(place, f"cannot read the image: {error.strerror}") from error
    except ValueError as error:
        raise FileSystemError(place, str(error)) from None


def _whole_image(source: Image | Path) -> Image:
    image = source if isinstance(source, Image) else Image.of(source.read_bytes())
    image.check()
    return image
