"""The package as users get it, away from the checkout."""

import shutil
import sys

import pytest
from usage.commands import CHECKOUT, GLOO, SCRIPTS, run

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture
def source(tmp_path):
    """A copy, since a build writes into its source tree."""
    copy = tmp_path / "source"
    for folder in ("deepcompile", "csrc"):
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / file, copy)
    return copy


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    [built] = source.parent.glob("*.whl")
    return built


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Everything"]):
        run(*git, *words, cwd=source)
    return f"git+{source.as_uri()}"


def modules(root):
    return {path.relative_to(root) for path in (root / "deepcompile").rglob("*.py")}


def install(source, package):
    site = source.parent / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, package(source))
    assert modules(site) == modules(source)
    assert {path.name for path in (site / "deepcompile/_csrc").iterdir()} >= {
        path.name for path in (source / "csrc/compile").iterdir()
    }
    shutil.rmtree(source)
    return site


def test_an_install_from_git_is_whole(source):
    [entry_points] = install(source, git_url).glob("*.dist-info/entry_points.txt")
    assert "deepcompile._backend:backend" in entry_points.read_text()


def test_a_wheel_trains_with_no_import(tmp_path, source):
    site = install(source, wheel)
    output = run(GLOO, shutil.copy(SCRIPTS / "backend_only.py", tmp_path), PYTHONPATH=site)
    assert output.count(f"trained with {site}/deepcompile/__init__.py") == 2
