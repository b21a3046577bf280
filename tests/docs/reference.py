"""Writes docs/api.md from the exports' docstrings: `python -m tests.docs.reference`."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import attrs

PAGE = Path(__file__).parents[2] / "docs/api.md"
MODULES = ("orca_trio", "orca_trio.adapter", "orca_trio.serving", "orca_trio.testing")
OPENING = """\
# API reference

Every public name, with its signature and its docstring. `python -m tests.docs.reference` writes
this page from the code.
"""
SECTION = re.compile(r"^(Args|Returns|Yields|Raises|Example):\n((?:    .*\n?|\n)+)", re.MULTILINE)
MADE_BY_THE_LIBRARY = ("Conversation", "Session", "AbortSignal", "Flow", "Loop")


def render():
    parts = [OPENING]
    for module, names in exports().items():
        parts += [f"## {module.__name__}\n", f"{markdown(inspect.getdoc(module))}\n"]
        parts += [f"### {name}\n\n{entry(name, getattr(module, name))}\n" for name in names]
    return "\n".join(parts)


def exports():
    """Each module, with those of its names that no earlier one has."""
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        found[module] = [name for name in module.__all__ if name not in seen]
        seen.update(module.__all__)
    return found


def entry(name, thing):
    if name in ("Ok", "Err", "Result"):
        return "From the `result` package; see [Errors and results](errors.md#result)."
    if inspect.ismodule(thing):
        functions = (method(name, tree(getattr(thing, each))) for each in thing.__all__)
        return paragraphs(markdown(inspect.getdoc(thing)), *functions)
    if inspect.isfunction(thing):
        return paragraphs(f"`{spell(tree(thing))}`", markdown(inspect.getdoc(thing)))
    if inspect.isclass(thing):
        nodes = list(members(thing))
        fields = "\n".join(field(*each) for each in nodes if not is_method(each[1]))
        methods = (method(name, node) for _, node, _ in nodes if is_method(node))
        return paragraphs(heading(thing), markdown(inspect.getdoc(thing)), fields, *methods)
    value, docstring = constant(name)
    return paragraphs(f"`{name} = {value}`", markdown(docstring))


def paragraphs(*texts):
    return "\n\n".join(filter(None, texts))


def markdown(docstring):
    return SECTION.sub(section, f"{docstring or ''}\n").strip()


def section(found):
    title, body = found[1], textwrap.dedent(found[2]).strip()
    if title == "Example":  # `py`, because the manual's `python` blocks are whole programs
        return f"```py\n{body}\n```\n\n"
    if title in ("Args", "Raises"):
        items = re.sub(r"^(\S+): ", r"- `\1`: ", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
        return f"{title.replace('Args', 'Arguments')}:\n\n{items}\n\n"
    return f"{title}: {body}\n\n"


def method(owner, node):
    docstring = markdown(ast.get_docstring(node))
    if node.name == "__init__":
        return paragraphs(f"`{owner}({arguments_of(node)})`", docstring)
    return paragraphs(f"#### {owner}.{node.name}", f"`{spell(node)}`", docstring)


def field(cls, node, docstring):
    if isinstance(node, ast.AnnAssign):
        declared = f"{node.target.id}: {ast.unparse(node.annotation)}{default(cls, node)}"
    else:
        declared = f"{node.name}: {ast.unparse(node.returns)}"
    note = textwrap.indent(markdown(docstring), "  ").strip()
    return f"- `{declared}`" + (f": {note}" if note else "")


def is_method(node):
    return not isinstance(node, ast.AnnAssign) and "property" not in decorators_of(node)


def decorators_of(node):
    return [ast.unparse(decorator) for decorator in node.decorator_list]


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
    for node, docstring in with_docstrings(tree(cls).body):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield cls, node, docstring
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and is_listed(cls, node):
            yield cls, node, ast.get_docstring(node)


def with_docstrings(body):
    """Each statement, with the string that follows it, which documents a field or a constant."""
    for node, following in zip(body, [*body[1:], None], strict=False):
        documented = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
        yield node, inspect.cleandoc(following.value.value) if documented else ""


def is_listed(cls, node):
    if re.search(r"\b(overload|setter|rule|invariant|initialize)\b", " ".join(decorators_of(node))):
        return False
    is_constructor = node.name == "__init__" and cls.__name__ not in MADE_BY_THE_LIBRARY
    return is_constructor or not node.name.startswith("_")


def default(cls, node):
    field = attrs.fields_dict(cls).get(node.target.id) if attrs.has(cls) else None
    plain = field is not None and isinstance(field.default, int | float | str | tuple | None)
    return f" = {field.default!r}" if plain and field.default is not attrs.NOTHING else ""


def spell(node):
    returns = ast.unparse(node.returns) if node.returns else "None"
    call = f"{node.name}({arguments_of(node)})"
    verb = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    if any(decorator.endswith("contextmanager") for decorator in decorators_of(node)):
        return f"{verb}with {call} as {returns.partition('[')[2][:-1]}"
    return f"{verb}{call} -> {returns}"


def arguments_of(node):
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))


def tree(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def constant(name):
    """The source and the docstring of a type alias or another value."""
    modules = [module for key, module in sys.modules.items() if key.startswith("orca_trio.")]
    for module in (module for module in modules if name in vars(module)):
        for node, docstring in with_docstrings(ast.parse(inspect.getsource(module)).body):
            if isinstance(node, ast.AnnAssign | ast.Assign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                if ast.unparse(target) == name:
                    return ast.unparse(node.value), docstring
    raise LookupError(name)


def exported():
    return {name for module in MODULES for name in importlib.import_module(module).__all__}


if __name__ == "__main__":
    PAGE.write_text(render())
