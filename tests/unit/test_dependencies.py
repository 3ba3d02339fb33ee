"""The ranges in pyproject.toml and the pins in constraints.txt, against the installed metadata."""

import ast
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = {
    extra: [Requirement(line) for line in lines if not line.startswith(PROJECT["name"])]
    for extra, lines in PROJECT["optional-dependencies"].items()
}
DECLARED = [*RUNTIME, *(requirement for extra in EXTRAS.values() for requirement in extra)]
PINS = dict(
    line.partition(";")[0].strip().split("==")
    for line in (ROOT / "constraints.txt").read_text().splitlines()
    if line and not line.startswith("#")
)


def get_name(requirement):
    return canonicalize_name(requirement.name)


def get_floor(requirement):
    bounds = (specifier for specifier in requirement.specifier if specifier.operator in (">=", "==", "~="))
    return max((Version(bound.version.removesuffix(".*")) for bound in bounds), default=None)


def list_dependencies(requirement):
    dependencies = map(Requirement, metadata.requires(requirement.name) or [])
    environments = [{"extra": extra} for extra in ("", *requirement.extras)]
    return [
        dependency
        for dependency in dependencies
        if not dependency.marker or any(map(dependency.marker.evaluate, environments))
    ]


def resolve_closure(requirements):
    closure, pending = set(), list(requirements)
    while pending:
        if (requirement := pending.pop()) not in closure:
            closure.add(requirement)
            pending += list_dependencies(requirement)
    return closure


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_third_party_import_is_declared():
    declared = {get_name(requirement) for requirement in [*RUNTIME, *EXTRAS["cluster"]]}
    imported = {name for path in ROOT.glob("explorer/**/*.py") for name in list_imported_packages(path)}
    providers = metadata.packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names - {"explorer"}
        if not declared.intersection(map(canonicalize_name, providers.get(name, [])))
    }
    assert "llvmlite" in imported and not undeclared


def test_no_floor_is_below_what_a_dependency_demands():
    too_low = [
        f"{declared} is below {demanded}"
        for requirements in (RUNTIME, *EXTRAS.values())
        for demanded in resolve_closure([*RUNTIME, *requirements])
        for declared in requirements
        if get_name(declared) == get_name(demanded)
        and get_floor(demanded)
        and (get_floor(declared) or Version("0")) < get_floor(demanded)
    ]
    assert not too_low


def test_constraints_pin_the_whole_closure_within_range():
    unsatisfied = {
        str(requirement)
        for requirement in resolve_closure(DECLARED)
        if get_name(requirement) not in PINS
        or not requirement.specifier.contains(PINS[get_name(requirement)], prereleases=True)
    }
    assert not unsatisfied


@pytest.mark.parametrize("name", ["llvmlite", "numba", "rich", "textual", "torch", "transformers"])
def test_a_library_whose_private_interfaces_are_used_is_held_to_its_minor_version(name):
    (requirement,) = (requirement for requirement in RUNTIME if get_name(requirement) == name)
    pinned = Version(PINS[name])
    assert f"{pinned.major}.{pinned.minor + 1}" not in requirement.specifier
    assert get_floor(requirement).release[:2] == pinned.release[:2]
