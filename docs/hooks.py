"""MkDocs hooks. The pages are written to be read in the repository, and these make a site of them."""

import inspect
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import jaxq

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text("utf-8")


def on_config(config):
    """The README's tables of pages are the menu."""
    config.nav = ["README.md"]
    for section, rows in re.findall(r"^\| (\w+) \| Topic \|\n(.*?)\n\n", README, re.MULTILINE | re.DOTALL):
        pages = re.findall(r"^\| \[([^]]*)\]\(docs/([^)]*)\)", rows, re.MULTILINE)
        config.nav.append({section: [{title: path} for title, path in pages]})
    config.nav.append({"Project": ["CHANGELOG.md", "CONTRIBUTING.md"]})


def on_files(files, config):
    """Add the README, and the files outside docs/ that pages link to."""
    pages = "\n".join(page.content_string for page in files.documentation_pages())
    links = set(re.findall(r"\]\(\.\./([^)#]+)", pages))
    links |= set(re.findall(r"\]\((?!docs/|\w+:)([^)#]+)", README))
    for path in sorted(links | {"README.md"}):
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((docs/|\.\./)", "](", markdown)


def on_page_content(html, page, **_):
    """Fail the build if the reference leaves out a public name."""
    if page.file.src_uri == "api.md":
        modules = [jaxq, *(value for name in jaxq.__all__ if inspect.ismodule(value := getattr(jaxq, name)))]
        names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
        if missing := [name for name in names if f'id="{name}"' not in html]:
            raise PluginError(f"docs/api.md leaves out {', '.join(missing)}.")
