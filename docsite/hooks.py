"""Makes a site of the pages under docs/, which are written to be read in the repository too.

The README is the front page, and its table of pages is the navigation. A link to a file outside
docs/ leads to a page that shows that file.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel
from reference import refreshed

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
HOME_OF_UNLISTED = "How to"
LINK_TO_SOURCE = re.compile(r"\]\(\.\./(?!README\.md)([^)#]+?)/?\)")


def on_config(config):
    listing = (ROOT / "README.md").read_text().partition("\n## Documentation\n")[2]
    sections = {}
    for heading, cell in re.findall(r"^\| *(?:\*\*(.*)\*\*)? *\|(.*?)\|", listing, re.M):
        if heading:
            section = sections[heading] = []
        for title, page in re.findall(r"\[([^]]+)\]\(docs/([\w-]+\.md)\)", cell):
            section.append({title: page})
    pages = sorted(page.name for page in DOCS.glob("*.md"))
    sections[HOME_OF_UNLISTED] += [page for page in pages if f"(docs/{page})" not in listing]
    config.nav = [{"Overview": "index.md"}, *({name: each} for name, each in sections.items())]


def on_pre_build(config):
    reference = DOCS / "api.md"
    if (text := refreshed(reference.read_text())) != reference.read_text():
        reference.write_text(text)


def on_files(files, config):
    def add(path, content, **options):
        files.append(File.generated(config, path, content=content, **options))

    add("index.md", (ROOT / "README.md").read_text().replace("](docs/", "]("))
    add("logo.svg", (ROOT / "runtime/_ui/static/logo.svg").read_text())
    texts = (page.read_text() for page in DOCS.glob("*.md"))
    for path in sorted({path for text in texts for path in LINK_TO_SOURCE.findall(text)}):
        if (ROOT / path).exists():  # otherwise MkDocs reports the link
            add(f"source/{path}.md", _listing(path), inclusion=InclusionLevel.NOT_IN_NAV)


def on_page_markdown(markdown, **_):
    markdown = LINK_TO_SOURCE.sub(r"](source/\1.md)", markdown)
    return markdown.replace("](../README.md", "](index.md")


def _listing(path):
    """A page that shows a file, or the Python files of a folder."""
    place, parts = ROOT / path, [f"# {path}"]
    for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
        if text := file.read_text():
            title = os.path.relpath(file, ROOT)
            parts.append(f'````{file.suffix[1:] or "text"} title="{title}"\n{text}````')
    return "\n\n".join(parts)
