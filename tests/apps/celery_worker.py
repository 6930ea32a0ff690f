import importlib
import json
import os

from tests.apps.celery_tasks import make_app

for module in filter(None, os.environ.get("TEST_PRELOAD", "").split(",")):
    importlib.import_module(module)

app = make_app(json.loads(os.environ["TEST_CELERY_SETTINGS"]))
