"""Sphinx's settings for the manual: `sphinx-build -W docs build/site`.

The pages are plain Markdown that reads the same in the repository. The hooks below supply what only a site needs.
"""

import importlib
import inspect
import re
from collections import defaultdict
from html import escape
from pathlib import Path

import tilec

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\((?!https:)([\w./-]+)(#[\w-]+)?\)")  # a path, and perhaps a heading

project, release = "tilec", tilec.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
myst_url_schemes = {"https": None, "listing": "source/{{path}}.html"}
default_role = "code"
smartquotes = False

html_theme, html_title = "furo", f"tilec {release}"
html_static_path, html_css_files = ["site.css"], ["site.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False

add_module_names = False
toc_object_entries = False  # the theme would copy them all for each page
autodoc_typehints, autodoc_member_order = "none", "bysource"
# Methods that only the compiler calls.
INTERNAL = "add afresh as_fragment as_shared as_tmem compile_time_arguments from_digits place_of regular runtime_args"
autodoc_default_options = {"members": True, "exclude-members": INTERNAL.replace(" ", ",")}

# Where to describe the classes that several modules offer.
HOMES = {"Fragment": "tilec.layout", "Layout": "tilec.layout", "Profiler": "tilec", "TensorSupplyType": "tilec"}
# The sections of the language's reference, with the modules whose names they hold.
TOPICS = {
    "Programs and parameters": "function parameters element_types scalar",
    "Kernels and threads": "kernel",
    "Loops": "loops persistent",
    "Branches and assertions": "control",
    "Memory and copies": "memory copies",
    "GEMM": "gemm block_scales sparse stmt",
    "Reductions and atomics": "reductions reducers atomics",
    "Scalar functions": "functions random",
    "Warp and block collectives": "collectives",
    "Layouts and annotations": "annotate mapping ownership",
    "Printing and external CUDA": "external",
    "Barriers and asynchronous work": "barriers asynchronous tensor_maps",
    "Tensor memory": "tensor_memory",
    "For TileLang and TVM programs": "tvm_spellings vectors raw_instructions",
}


def entries(module_name):
    """Yields the defining module and an autodoc entry for each public function and class. Aliases share an entry."""
    module, spellings = importlib.import_module(module_name), defaultdict(list)
    for name in sorted(module.__all__, key=lambda name: name.lower().lstrip("_")):
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
            spellings[value].append(name)
    for value, names in spellings.items():
        name, *aliases = sorted(names, key=lambda name: name != value.__name__)
        entry = f".. auto{'class' if inspect.isclass(value) else 'function'}:: {module_name}.{name}\n"
        if value is tilec.JITKernel:
            entry += "   :inherited-members:\n"
        if (home := HOMES.get(name, module_name)) != module_name:
            entry = f"`{name}` is :py:class:`{home}.{name}`.\n"
        if aliases:
            entry += "\n   Also " + ", ".join(f"`{alias}`" for alias in aliases) + ".\n"
        yield value.__module__.rpartition(".")[2], entry + "\n"


def reference(module_name):
    if module_name != "tilec.language":
        return "".join(entry for _, entry in entries(module_name))
    topic_of = {home: topic for topic, homes in TOPICS.items() for home in homes.split()}
    sections = defaultdict(str, dict.fromkeys(TOPICS, ""))
    for home, entry in entries(module_name):
        sections[topic_of.get(home, "Others")] += entry
    return "".join(f"{topic}\n{'-' * len(topic)}\n\n{text}" for topic, text in sections.items())


def linked_source(link):
    """The file or folder outside the manual that a page's link names, if it does."""
    path = (ROOT / "docs" / link).resolve()
    return path.relative_to(ROOT) if ROOT / "docs" not in path.parents and path.parent != ROOT else None


def with_includes(text):
    """Fills in `<!-- include FILE -->`, for a file of the repository's root, and points its links at the pages."""

    def included(match):
        return LINK.sub(r"](../\1\2)", (ROOT / match[1]).read_text())

    text = re.sub(r"<!-- include (\S+) -->", included, text)
    for outside, inside in {"../docs/": "", "../README.md": "index.md", "../CHANGELOG.md": "changelog.md"}.items():
        text = text.replace(f"]({outside}", f"]({inside}")
    return text


def expand(app, page, source):
    """Fills in `.. public:: MODULE` and includes, and sends links to source files to their listings."""
    text = re.sub(r"^\.\. public:: (\S+)$", lambda match: reference(match[1]), source[0], flags=re.MULTILINE)
    source[0] = LINK.sub(
        lambda match: f"](listing:{path})" if (path := linked_source(match[1])) else match[0], with_includes(text)
    )


def listings(app):
    """A page for each linked source file, and one that names the files of each linked folder."""
    links = (link for page in ROOT.glob("docs/*.md") for link, _ in LINK.findall(with_includes(page.read_text())))
    for name in set(map(linked_source, links)) - {None}:
        path, title = ROOT / name, escape(str(name))
        text = path.read_text() if path.is_file() else "\n".join(sorted(file.name for file in path.glob("*.*")))
        code = app.builder.highlighter.highlight_block(text, "python" if path.suffix == ".py" else "text")
        yield f"source/{name}", {"title": title, "body": f"<h1>{title}</h1>{code}"}, "page.html"


def setup(app):
    app.connect("source-read", expand)
    app.connect("html-collect-pages", listings)
