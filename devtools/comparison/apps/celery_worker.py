"""What `celery -A` loads."""

import json
import os

from devtools.comparison.apps.celery_app import make_app

app = make_app(**json.loads(os.environ["COMPARISON_APP"]))
