import os
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

from ncm_lib.core.models import load_model
from ncm_lib.run.job import open_job

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
NCM = [str(Path(sys.executable).with_name("ncm"))]


def ncm(*arguments, cwd=None, **environment):
    "Run the installed command."
    command = [*NCM, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, encoding="utf-8")


@pytest.fixture(scope="session", autouse=True)
def fresh_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCM_STORE", str(tmp_path_factory.mktemp("store")))
        patch.delenv("NCM_DATA_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny():
    return load_model("tiny", device="cpu")


@pytest.fixture(scope="session")
def chain(tmp_path_factory, fresh_store):
    "The whole smoke chain under papermill, with a broken kernel registered as python3."
    out, jupyter = tmp_path_factory.mktemp("out"), tmp_path_factory.mktemp("jupyter")
    (jupyter / "kernels" / "python3").mkdir(parents=True)
    (jupyter / "kernels" / "python3" / "kernel.json").write_text('{"argv": ["false"], "language": "python"}')
    done = ncm("run", "--profile", "smoke", "--out", out, cwd=out, JUPYTER_PATH=str(jupyter))
    assert done.returncode == 0, done.stderr
    return done, out


@pytest.fixture(scope="session")
def smoke(chain):
    "The job of the finished smoke run."
    return open_job("smoke", out=chain[1])
