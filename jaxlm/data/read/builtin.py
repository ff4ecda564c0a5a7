"""The built-in corpora: text that every CPython carries. Its source is parsed, never imported."""

import ast
import importlib.util
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxlm.errors import require
from jaxlm.util.cache import cached
from jaxlm.util.files import digest, read_json, write_json

PREFIX = "builtin:"
# Tests and generated tables are not typical code, and not every distribution ships them.
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
_SKIPPED |= {"encodings", "pydoc_data"}
# A line of a table, or an underline.
_DRAWING = re.compile(r"^ *([|+].*[|+]|[-=*~]{4,})$\n?", re.MULTILINE)
_DEFINITION = re.compile(r"\n\n+(?=(?:    )?(?:def |async def |class |@))")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def _library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # about escapes in someone else's strings
        return ast.parse(source)


def _sources() -> Iterator[str]:
    root = _library()
    paths = list(root.glob("*.py"))
    for folder in root.iterdir():
        if (folder / "__init__.py").is_file() and folder.name not in _SKIPPED:
            paths += folder.rglob("*.py")
    problem = f"The built-in corpora need the standard library's source, and {root} has none."
    require(paths, f"{problem} Set data.train.")
    for path in sorted(paths):
        is_skipped = _SKIPPED & set(path.relative_to(root).parts)
        if not is_skipped and not path.name.startswith("_sysconfigdata"):
            yield importlib.util.decode_source(path.read_bytes())


def _docstrings() -> Iterator[str]:
    def within(node: ast.AST) -> Iterator[str]:
        if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
            yield text
        for block in ("body", "orelse", "finalbody"):  # expressions hold no docstrings
            for statement in getattr(node, block, ()):
                yield from within(statement)

    for source in _sources():
        yield from within(_parse(source))


def _topics() -> Iterator[str]:
    """The language reference that `help()` shows, by section."""
    for node in _parse((_library() / "pydoc_data" / "topics.py").read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            for topic in ast.literal_eval(node.value).values():
                # Topics include one another. Cut at each heading, so that repeats can be dropped.
                yield from (part.strip() for part in re.split(r"\n\n(?=.+\n[*=-]{4,}\n)", topic))


def _distinct(texts: Iterable[str]) -> Iterator[dict[str, str]]:
    for text in dict.fromkeys(texts):
        if text.strip() and not re.search("[\ud800-\udfff]", text):  # half a character
            yield {"text": text}


def prose() -> Iterator[dict[str, str]]:
    return _distinct(_DRAWING.sub("", text) for text in [*_topics(), *_docstrings()])


def code() -> Iterator[dict[str, str]]:
    """The library's source, cut before each function, class and method."""
    return _distinct(part for source in _sources() for part in _DEFINITION.split(source))


def docstrings() -> Iterator[dict[str, str]]:
    """A docstring's body on one line, and its summary line."""
    pairs = {}
    for row in _distinct(_docstrings()):
        summary, _, body = row["text"].partition("\n\n")
        if "\n" not in summary and len(summary.split()) >= 2 and len(body.split()) >= 5:
            pairs[" ".join(body.split())] = summary.strip()
    return ({"prompt": body + "\n", "completion": summary} for body, summary in pairs.items())


CORPORA = {"prose": prose, "code": code, "docstrings": docstrings}


def signature(name: str) -> str:
    return digest(name, sys.version, sys.base_prefix, Path(__file__).read_text(encoding="utf-8"))


def rows(name: str) -> list[dict[str, str]]:
    """A corpus's rows. Parsing the library takes seconds, so they are cached."""

    def parse(folder: Path) -> None:
        write_json(folder / "rows.json", {"rows": list(CORPORA[name]())})

    folder = cached("corpora", signature(name), parse)
    return read_json(folder / "rows.json")["rows"]
