"Run every stage's driver in this one process, and print the settings that each one reads."

import importlib
import json
import sys
from pathlib import Path

from ncm_lib.core.settings import Settings
from ncm_lib.run.chain import select
from ncm_lib.run.job import open_job

job, read, found = open_job("smoke"), set(), {}


def spy(self, name):
    if name in FIELDS and "ncm_lib/run/" not in Path(sys._getframe(1).f_code.co_filename).as_posix():
        read.add(name)
    return object.__getattribute__(self, name)


FIELDS, Settings.__getattribute__ = set(Settings.model_fields), spy
for name in select([], job):
    read.clear()
    importlib.import_module(job.store.stages[name].module).run(job.settings, job.store)
    found[name] = sorted(read)
print(json.dumps(found))
