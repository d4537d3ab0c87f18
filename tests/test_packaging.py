"""The package as pip installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run_python

PIP = "-m", "pip", "--quiet", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_runs_from_a_read_only_folder_with_no_compiler(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run_python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("hotloop-*-py3-none-any.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *arguments], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    run_python(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    assert files_in(site / "hotloop") == files_in(source / "src" / "hotloop")
    assert (site / "hotloop" / "py.typed").exists() and list(site.rglob("chain.cuh"))

    installed = files_in(site)
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    environment["HOTLOOP_CACHE_DIR"] = str(tmp_path / "cache")

    def output(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    try:
        assert output("-c", "import hotloop; print(hotloop.__file__)").startswith(str(site))
        demo = json.loads(output(site / "bin" / "hotloop", "train", "--json"))
    finally:
        subprocess.run(["chmod", "-R", "u+w", site], check=True)
    assert demo["validation"]["accuracy"] > 0.95 and files_in(site) == installed
