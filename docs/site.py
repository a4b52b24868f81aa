"""Hooks for `make docs`. They add the pages that are made from other files: the README, and the API reference."""

import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

import batchwright.cli

ROOT = Path(__file__).resolve().parents[1]
MODULES = [
    *(f"batchwright.{path.parent.name}" for path in ROOT.glob("src/batchwright/[a-z]*/__init__.py")),
    *(f"batchwright.{path.stem}" for path in ROOT.glob("src/batchwright/[a-z]*.py")),
]


def on_files(files, config):
    sources = {"index.md": "README.md", "contributing.md": "CONTRIBUTING.md", "changelog.md": "CHANGELOG.md"}
    pages = {name: _with_site_links((ROOT / source).read_text()) for name, source in sources.items()}
    pages |= {f"api/{name}.md": f"# {name}\n\n::: {name}\n" for name in MODULES if name != "batchwright.cli"}
    pages["api/batchwright.md"] = _public_names()
    pages["api/commands.md"] = _commands()
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_post_page(html, page, config):
    """The engine's name for `open` is none of the user's."""
    return html.replace("open_store", "open") if page.file.src_uri == "api/batchwright.md" else html


def _with_site_links(text):
    text = text.replace("](docs/", "](").replace("](CONTRIBUTING.md", "](contributing.md")
    text = text.replace("](CHANGELOG.md", "](changelog.md")
    return re.sub(r"\[([^]]+)\]\(LICENSE\)", r"\1", text)


def _public_names():
    """The package lists its names only when it runs, so each is asked for by itself."""
    entry = "::: batchwright.{}\n    options: {{heading: {name}, toc_label: {name}}}"
    entries = [entry.format(getattr(batchwright, name).__name__, name=name) for name in batchwright.__all__]
    return "\n\n".join(["# batchwright", *entries])


def _commands():
    sections = ["# Commands"]
    for name, command in typer.main.get_command(batchwright.cli._app).commands.items():
        context = typer.Context(command, info_name=f"batchwright {name}", terminal_width=110)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)
