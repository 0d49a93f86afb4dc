"""Hooks for MkDocs. The site mirrors the repository, so that the same links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = ["*.md", "docs/*", "examples/*.py", "dimc/models/families/gpt2.py", "tools/cudasim/README.md"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for file in [each for each in files if each.src_dir == config.docs_dir]:
        files.remove(file)
    for path in (each for pattern in PUBLISHED for each in ROOT.glob(pattern)):
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Show the name of an example's file as its title."""
    return re.sub(r"^```python file=(\S+)", r'```python title="\1"', markdown, flags=re.MULTILINE)
