"""Follows docs/tutorial.md as a reader does: in one shell, saving each Python block under the name that it gives."""

import re
import subprocess

from tests.support.common import ROOT

CLUSTER = "slurm+ssh://me@login.example.org --set scratch=/scratch/me"
ANSWER = "Pi is about 3.14"


def follow(steps, folder, env, replace):
    """Return what each of the numbered steps prints. `replace` maps texts, such as the cluster, to the test's own."""
    sections = dict(re.findall(r"^## (\d)\. (.*?)(?=^## )", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M))
    script = ""
    for step in steps:
        script += "echo '<step>'\n"
        for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", sections[str(step)], re.S | re.M):
            script += text if language == "sh" else f"cat >{text.split()[1]} <<'END'\n{text}END\n"
    for old, new in replace.items():
        assert old in script, f"the tutorial no longer holds {old!r}"
        script = script.replace(old, new)
    env = env | {"GRIDJOBS_CONFIG": f"{folder}/clusters.toml", "GRIDJOBS_LOCAL_STATE": f"{folder}/state"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return dict(zip(steps, done.stdout.split("<step>\n")[1:], strict=True))
