"""`make bench`. Run it on an otherwise idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

from huggingface_hub import constants

from tests.benchmarks import causes, checks, circuits, precision, record, screen, storage, wide, words, worker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts",
    nargs="*",
    default=["worker", "screen"],
    help="also: causes, words, circuits, checks, storage, wide, precision, record",
)
parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
parser.add_argument("--only", action="append", help="one column of `wide`")
parser.add_argument("--folder", type=Path, help="keep the generated models here")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users and the baselines have their bytecode
    os.environ.update({f"XDG_{kind}_HOME": f"{scratch}/{kind}" for kind in ("DATA", "CONFIG", "CACHE")})
    directory = arguments.folder or Path(scratch)
    parts = {
        "worker": lambda: worker.run_benchmarks(arguments.peers),
        "screen": lambda: screen.run_benchmarks(arguments.peers, directory),
        "words": lambda: words.run_benchmarks(arguments.peers, directory),
        "circuits": lambda: circuits.run_benchmarks(arguments.peers, directory),
        "checks": lambda: checks.run_benchmarks(arguments.peers, directory),
        "causes": lambda: causes.run_benchmarks(directory),
        "storage": lambda: storage.run_benchmarks(directory),
        "wide": lambda: wide.run_benchmarks(directory, arguments.only),
        "precision": lambda: precision.run_benchmarks(directory),
        "record": lambda: record.run_benchmarks(directory),
    }
    for name in arguments.parts:
        parts[name]()
