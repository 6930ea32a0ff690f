import subprocess
import sys

import pytest

from tests.support.processes import clean_environment


@pytest.mark.parametrize(
    ("module", "hint"),
    [
        ("lightning", "needs Lightning. Install `lightning` or `pytorch-lightning`."),
        ("transformers", "needs Transformers. Install `transformers[torch]`."),
    ],
)
def test_a_missing_library_gives_a_hint(module, hint):
    hidden = "dict.fromkeys(['torch', 'lightning', 'pytorch_lightning', 'transformers'])"
    code = f"import sys; sys.modules.update({hidden}); import jobguard.{module}"

    ended = subprocess.run([sys.executable, "-c", code], env=clean_environment(), capture_output=True, text=True)

    assert ended.stderr.splitlines()[-1] == f"ImportError: jobguard.{module} {hint}"
