"""Small projects and packages for tests of shipping. The packages are made here, so no index is needed."""

import base64
import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from uv import find_uv_bin

from tests.support.common import ROOT
from tests.support.standin import LoopbackServer, Reply


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def wheel(folder, name, version, *, needs=(), tag="py3-none-any", body=""):
    """Its module has `VERSION`, and its command `NAME-version` prints that."""
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n{body}",
        f"{name}/more.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-version = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for inside, text in files.items():
            archive.writestr(inside, text)
    return path


class Index(LoopbackServer):
    """A private package index over a folder of wheels."""

    PASSWORD = "hunter2-of-the-index"

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    @property
    def address(self):
        return f"http://me:{self.PASSWORD}@127.0.0.1:{self.port}/simple"

    def handle(self, request):
        if request.headers.get("Authorization") != f"Basic {base64.b64encode(f'me:{self.PASSWORD}'.encode()).decode()}":
            return Reply("who?", 401)
        kind, name = request.path.strip("/").split("/")
        if kind == "files":
            return Reply((self.folder / name).read_bytes())
        links = [
            f'<a href="/files/{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">{path.name}</a>'
            for path in self.folder.glob(f"{name}-*.whl")
        ]
        return Reply("".join(links), 200 if links else 404, {"Content-Type": "text/html", "Cache-Control": "no-cache"})


# Defaults for a lab's root, under which every job runs with no network at all.
OFFLINE = {"setup": '[ -n "$OFFLINE" ] || exec env OFFLINE=1 unshare --net bash "$GRID_TMP/start"'}


def as_flags(settings):
    return [
        f"--set={name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()
    ]


@contextlib.contextmanager
def example_project():
    """Give a locked copy of example_project/, in a folder that no lab can see."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        project = Path(shutil.copytree(ROOT / "example_project", f"{folder}/project"))
        subprocess.run([find_uv_bin(), "lock", "--quiet", "--python", sys.executable], cwd=project, check=True)
        yield project
