"Run every stage's driver in this one process, and print the settings that each one reads."

import importlib
import json
import sys

from ncm_lib.core.settings import Settings
from ncm_lib.run.chain import select
from ncm_lib.run.job import open_job

job, read, found = open_job("smoke"), set(), {}


def bookkeeping(frame):
    "Whether a fingerprint is being made, and not a result."
    return frame is not None and (frame.f_code.co_name == "recipe_of" or bookkeeping(frame.f_back))


def spy(self, name):
    if name in FIELDS and not bookkeeping(sys._getframe(1)):
        read.add(name)
    return object.__getattribute__(self, name)


FIELDS, Settings.__getattribute__ = set(Settings.model_fields), spy
for name in select([], job):
    read.clear()
    importlib.import_module(job.store.stages[name].module).run(job.settings, job.store)
    found[name] = sorted(read)
print(json.dumps(found))
