"""What MkDocs calls during a build: it adds the changelog, the generated pages and GitHub's anchors."""

from collections import Counter
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

from generators import GENERATED

MARKER = "<!-- generated -->"
"""A generated page's body replaces this line and what follows, which is for readers of the source."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the changelog, which lies in the folder above the other pages."""
    text = Path(config.docs_dir).with_name("CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Return the page's text, with its generated body and with links to the site's changelog."""
    earlier: Counter[str] = Counter()

    def github_anchor(title: str, separator: str) -> str:
        """GitHub numbers a repeated title with `-1`, where Python-Markdown would write `_1`."""
        anchor = slugify(case="lower")(title, separator)
        earlier[anchor] += 1
        return anchor if earlier[anchor] == 1 else f"{anchor}-{earlier[anchor] - 1}"

    config.mdx_configs["toc"]["slugify"] = github_anchor
    if write := GENERATED.get(page.file.src_uri):
        markdown = markdown[: markdown.index(MARKER)] + write()
    return markdown.replace("../CHANGELOG.md", "CHANGELOG.md")
