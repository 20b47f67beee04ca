"""The layers of docs/architecture.md."""

import ast
import subprocess
import sys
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


def test_importing_touches_no_device_and_loads_no_extra(pytestconfig):
    program = (
        "import sys, jax, viva_jax\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"  # refused once a backend has started
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    slow = {"flax", "optax", "matplotlib", "huggingface_hub", "rich", "jax.experimental.pallas"}
    assert not slow & set(done.stdout.split())
