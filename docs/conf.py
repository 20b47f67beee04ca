"""Builds the manual as a site, with `make docs`."""

import importlib
import inspect
import re
from importlib import metadata
from pathlib import Path

from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

import viva_jax

project = "viva_jax"
release = metadata.version("viva-jax")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "literal"  # docstrings mark code with single backticks, as Markdown does
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True


def public_modules():
    root = Path(viva_jax.__file__).parents[1]
    for path in sorted(root.glob("viva_jax/**/__init__.py")):
        if "__all__" in path.read_text(encoding="utf-8"):
            yield importlib.import_module(".".join(path.parent.relative_to(root).parts))


def check_reference(app, environment):
    """Warns of a name in an `__all__` that the reference lacks, or that has no docstring."""
    listed = environment.domains["py"].objects
    for module in public_modules():
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            if path not in listed or not getattr(module, name).__doc__:
                logging.getLogger(__name__).warning(f"{path} is not documented in api.md")


def keep_properties(app, what, name, member, skip, options):
    """Lists a public property even if its name is all that describes it."""
    return False if isinstance(member, property) and not name.startswith("_") else None


def tidy_signature(app, what, name, member, options, signature, returns):
    if signature is None:
        return None
    if what == "class" and signature.startswith("(_"):  # private fields: functions make these
        return "", returns
    if what == "class" and signature == "(*args, **kwargs)":  # that of NNX's metaclass
        initializer = inspect.signature(member.__init__)
        signature = stringify_signature(initializer, show_annotation=False).replace("self, ", "")
    signature = re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", signature)
    return re.sub(r"=<[^=]*>", "=...", signature), returns


def setup(app):
    app.connect("autodoc-skip-member", keep_properties)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("env-check-consistency", check_reference)
