"""Checks the wheel and the git URL outside the checkout: `make wheel-check`.

Each is installed alone in a new environment, which borrows this one's libraries.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.terminal import Terminal
from tests.support.tiny import SMALL

CHECKOUT = Path(__file__).resolve().parents[2]


def check_installation(directory, source):
    def run_process(*argv):
        return subprocess.run(argv, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout

    for kind in ("DATA", "CONFIG"):
        os.environ[f"XDG_{kind}_HOME"] = str(directory / kind)
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run_process(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        (requirement,) = directory.glob("*.whl")
    run_process(sys.executable, "-m", "venv", "env")
    run_process("env/bin/pip", "install", "--quiet", "--no-deps", requirement)
    (packages,) = directory.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run_process("env/bin/python", "-c", "import explorer; print(explorer.__file__)").startswith(str(packages))

    run_process("env/bin/pip", "check")

    program = str(directory / "env/bin/decision-explorer")
    assert "calculator-tour" in run_process(program, "sessions")
    run_process(program, "export", "gpt2-names-tour", "--output", "tour.html")
    report = json.loads(run_process(program, "report", "--model", SMALL, "--json"))
    assert report["messages"][-1]["content"] == "ANSWER: 19"
    for argv, text in (
        (["replay", "calculator-tour"], "gap +1.75"),
        (["replay", "reasoning-tour"], "L34"),
        (["--model", SMALL], "gap +1.77"),
    ):
        with Terminal([program, *argv], cwd=directory) as terminal:
            terminal.wait_for(text)
            terminal.send_keys("T")
            terminal.wait_for("colour-blind")
    print(f"The {source} runs its main job and finds its themes, scenarios and sessions.")


if __name__ == "__main__":
    for source in ("wheel", "git URL"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # a kernel may still be compiling
            check_installation(Path(name).resolve(), source)
