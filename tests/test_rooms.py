"""The layers of docs/architecture.md."""

import ast
from pathlib import Path

import viva_jax

LAYERS = [
    ["arguments", "extras", "tables", "formats", "hardware"],
    ["weights"],
    ["kernels"],
    ["ops"],
    ["calibration", "checkpoints", "streaming", "planning", "measuring"],
    ["nn", "linen", "training"],
    ["models"],
    ["cli", "__init__", "__main__"],
]
HEIGHTS = {room: height for height, rooms in enumerate(LAYERS) for room in rooms}


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, _, rest in (name.partition(".") for name in names):
            if package == "viva_jax":
                room = rest.partition(".")[0]
                yield room if room in HEIGHTS else "__init__"


def test_imports_never_point_up():
    root = Path(viva_jax.__file__).parent
    upward = [
        (str(path.relative_to(root)), room)
        for path in root.rglob("*.py")
        for room in imported_rooms(path)
        if HEIGHTS[room] > HEIGHTS[path.relative_to(root).parts[0].removesuffix(".py")]
    ]
    assert upward == []
