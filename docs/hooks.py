"""What mkdocs needs to build pages that are written to be read in the repository too."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
_OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")
_DOCTEST = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.DOTALL | re.MULTILINE)


def on_files(files: Files, config: Any) -> None:
    """Add the files outside docs/ that pages link to. A missing one stays a broken link."""
    pages = files.documentation_pages()
    for name in {name for page in pages for name in _OUTSIDE.findall(page.content_string)}:
        if (ROOT / name).is_file():
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """On the site, those files lie beside the pages."""
    return markdown.replace("](../", "](").replace("](docs/", "](")


class Docstrings(griffe.Extension):
    """Fences doctests, and sorts out what is inherited and what is not worth an entry."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        # A base that no package exports has no entry, so its members are shown here.
        for base in cls.mro():
            if _is_exported(base):
                break
            for name, member in base.members.items():
                if member.docstring and name not in cls.members:
                    cls.members[name] = member
        for name, member in list(cls.members.items()):
            if not member.docstring and name != "__init__":
                del cls.members[name]


def _is_exported(cls: griffe.Class) -> bool:
    package = cls.modules_collection[".".join(cls.path.split(".")[:2])]
    return cls.name in (package.exports or ())
