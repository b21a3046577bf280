"""Writes docs/api.md from the real exports: `python -m tests.docs.reference`."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import attrs

PAGE = Path(__file__).parents[2] / "docs/api.md"
MODULES = ("orca_trio", "orca_trio.adapter", "orca_trio.testing")
OPENING = """\
# API reference

Every public name, with its signature. `python -m tests.docs.reference` writes this page from the
code. The options behind `Unpack[...]` are described under [Options](backends.md#options).
"""


def render():
    parts, seen = [OPENING], set()
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}\n")
        for name in module.__all__:
            if name not in seen:
                seen.add(name)
                parts.append(f"### {name}\n\n{entry(name, getattr(module, name))}\n")
    return "\n".join(parts)


def entry(name, thing):
    if name in ("Ok", "Err", "Result"):
        return "From the `result` package; see [Errors and results](errors.md#result)."
    if inspect.ismodule(thing):
        return "\n".join([summary(thing), "", *(item(getattr(thing, n)) for n in thing.__all__)])
    if inspect.isfunction(thing):
        return f"`{signature(thing)}`\n\n{summary(thing)}"
    if inspect.isclass(thing):
        return "\n".join([heading(thing), "", summary(thing), "", *members(thing)]).strip()
    return f"`{name} = {alias(name)}`"


def heading(cls):
    bases = [base.__name__ for base in cls.__bases__ if base.__name__ in exported()]
    return f"`class {cls.__name__}" + (f"({', '.join(bases)})`" if bases else "`")


def members(cls):
    """Its fields and methods, and those it has from classes that are not themselves public."""
    for owner in cls.__mro__:
        hidden = owner.__name__ not in exported() and owner.__module__.startswith("orca_trio")
        if owner is not cls and owner.__name__ in exported():
            break
        if owner is cls or hidden:
            yield from own_members(owner)


def own_members(cls):
    body = tree(cls).body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            documented = isinstance(following, ast.Expr)
            note = f": {following.value.value}" if documented else ""
            yield f"- `{node.target.id}: {ast.unparse(node.annotation)}{default(cls, node)}`{note}"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and is_listed(cls, node):
            note = (ast.get_docstring(node) or "").partition("\n\n")[0].replace("\n", " ")
            yield f"- `{spell(node)}`" + (f": {note}" if note else "")


def is_listed(cls, node):
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if re.search(r"\b(overload|setter|rule|invariant|initialize)\b", decorators):
        return False
    made_by_users = cls.__name__ not in ("Conversation", "Session", "AbortSignal", "Flow")
    return not node.name.startswith("_") or (node.name == "__init__" and made_by_users)


def default(cls, node):
    field = attrs.fields_dict(cls).get(node.target.id) if attrs.has(cls) else None
    plain = field is not None and isinstance(field.default, int | float | str | tuple | None)
    return f" = {field.default!r}" if plain and field.default is not attrs.NOTHING else ""


def item(function):
    return f"- `{signature(function)}`: {summary(function)}"


def signature(function):
    return spell(tree(function))


def spell(node):
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    returns = ast.unparse(node.returns) if node.returns else "None"
    if "property" in decorators:
        return f"{node.name}: {returns}"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    verb = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    if any(decorator.endswith("contextmanager") for decorator in decorators):
        return f"{verb}with {node.name}({arguments}) as {returns.partition('[')[2][:-1]}"
    return f"{verb}{node.name}({arguments}) -> {returns}"


def tree(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def summary(thing):
    return (thing.__doc__ or "").partition("\n\n")[0].strip().replace("\n    ", " ")


def alias(name):
    modules = [module for key, module in sys.modules.items() if key.startswith("orca_trio.")]
    for module in (module for module in modules if name in vars(module)):
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.AnnAssign) and node.target.id == name:
                return ast.unparse(node.value)
    raise LookupError(name)


def exported():
    return {name for module in MODULES for name in importlib.import_module(module).__all__}


if __name__ == "__main__":
    PAGE.write_text(render())
