"The notebooks, the exported library and the wheel agree."

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT

from ncm_lib.run.stages import STAGES


def sources(folder):
    return {path.relative_to(folder): path.read_text(encoding="utf-8") for path in folder.rglob("*.py")}


def test_export_leaves_no_diff(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copytree(ROOT / "ncm_lib", tmp_path / "ncm_lib")
    for name in ("pyproject.toml", "settings.ini"):
        shutil.copy(ROOT / name, tmp_path)
    for module in (tmp_path / "ncm_lib").glob("*/**/[!_]*.py"):
        module.unlink()
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert sources(tmp_path / "ncm_lib") == sources(ROOT / "ncm_lib")


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_has_just_the_three_parameters(name):
    cells = nbformat.read(ROOT / "nbs" / f"{STAGES[name].notebook}.ipynb", 4).cells
    tagged = [cell.source for cell in cells if cell.metadata.get("tags")]
    assert tagged == ['profile = "quick"\noverrides = ""\nout = ""']


def test_imports_point_one_way():
    rank = {"core": 0, "atlas": 1, "pathology": 2, "human": 2, "self_knowledge": 2, "beyond": 3, "results": 4, "run": 5}
    for path, text in sources(ROOT / "ncm_lib").items():
        if (own := path.parts[0]) in rank:
            imported = set(re.findall(rf"from (?:ncm_lib\.|\.{{{len(path.parts)}}})(\w+)\.", text)) - {own}
            assert all(rank[part] < rank[own] for part in imported), path


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    code = (
        "import ncm_lib, os; from ncm_lib.run.cli import main; assert ncm_lib.__file__.startswith(os.getcwd());"
        "raise SystemExit(main(['run', 'capabilities', '--profile', 'smoke']))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "figures" / "smoke" / "tables" / "capabilities.csv").exists()
