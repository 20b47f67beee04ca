"""Runs the examples of one Markdown page, or the cells of one notebook.

    python .ci/execute.py docs/weights.md
    python .ci/execute.py notebooks/1_weights.ipynb --save    # and stores the outputs

A page's `python` blocks share a namespace and run in an empty folder; its `py` blocks do not run.
A notebook runs in its own folder, as it does in Jupyter.
"""

import argparse
import contextlib
import re
import sys
import tempfile
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run_page(path: Path) -> None:
    text = path.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    if len(blocks) != text.count("```python"):
        sys.exit(f"{path}: a python block is indented or not closed, and so would not run")
    page = sys.modules["page"] = types.ModuleType("page")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in blocks:
            lines_above = "\n" * text.count("\n", 0, block.start(1))  # for tracebacks
            exec(compile(lines_above + block[1], path, "exec"), vars(page))


def run_notebook(path: Path, save: bool) -> None:
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(path, as_version=4)
    check_outputs(path, notebook)
    with tempfile.TemporaryDirectory() as sockets:  # so that the kernel opens no port
        nbclient.NotebookClient(
            notebook,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
            timeout=600,
            record_timing=False,
            store_widget_state=False,
            resources={"metadata": {"path": path.parent}},
        ).execute()
    if save:
        for cell in code_cells(notebook):  # progress bars and logs
            cell.outputs = [output for output in cell.outputs if not is_transient(output)]
        check_outputs(path, notebook)
        nbformat.write(notebook, path)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def is_transient(output) -> bool:
    widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return widget or output.get("name") == "stderr"


def check_outputs(path: Path, notebook) -> None:
    """Stored outputs are published, so they must not name this machine's folders."""
    folders = (ROOT, Path.home(), Path(sys.prefix), Path(tempfile.gettempdir()))
    for number, cell in enumerate(code_cells(notebook), start=1):
        for output in cell.outputs:
            data = output.get("data", {})
            text = output.get("text", "") + data.get("text/plain", "") + data.get("text/html", "")
            if "site-packages" in text or any(f"{folder}/" in text for folder in folders):
                sys.exit(f"{path}: the output of code cell {number} holds a local path:\n{text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a .md or an .ipynb file")
    parser.add_argument("--save", action="store_true", help="store a notebook's new outputs")
    args = parser.parse_args()
    if args.path.suffix == ".ipynb":
        run_notebook(args.path.resolve(), args.save)
    else:
        run_page(args.path.resolve())


if __name__ == "__main__":
    main()
