"""The package as users get it: installed elsewhere, and run outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from projects import UNTIMED, qualify_afresh

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The environment in which that install comes first on the import path."""
    folder = tmp_path_factory.mktemp("install")
    source, site = folder / "source", folder / "site"
    shutil.copytree(ROOT / "qualification", source / "qualification", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Add"]):
            subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test", *arguments], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, requirement], check=True)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "torchqual"}
    wanted = {path.relative_to(source / "qualification") for path in (source / "qualification/torchqual").rglob("*.*")}
    assert not {path for path in wanted if path.suffix != ".pyc" and not (site / path).exists()}
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_the_readmes_test_file_qualifies(installed, tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    where = f"import torchqual\nassert torchqual.__file__.startswith({installed['PYTHONPATH']!r})\n"
    (tmp_path / "test_model.py").write_text(source + where)
    ran = qualify_afresh(tmp_path, *UNTIMED, env=installed)
    assert (ran.status, list(ran.verdicts.values())) == (0, ["qualified", "qualified"])


def test_an_unrelated_run_imports_no_torch_and_writes_nothing(installed, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_it(): pass")
    script = "import sys, pytest; assert pytest.main(['-p', 'no:cacheprovider']) == 0; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=tmp_path, env=installed, capture_output=True, text=True, check=True
    )
    modules = done.stdout.splitlines()[-1].split()
    assert "torchqual.plugin" in modules
    assert not {"torch", "numpy", "matplotlib"} & set(modules)
    assert os.listdir(tmp_path) == ["test_other.py"]
