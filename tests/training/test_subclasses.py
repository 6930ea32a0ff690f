"""Subclasses of the callbacks, under the real trainers and with no worker."""

import subprocess
import sys

from tests.support.processes import clean_environment
from tests.training.driving import needs

pytestmark = needs("torch", "lightning", "transformers", "accelerate")

SCRIPT = """
import lightning, torch, transformers
import jobguard.lightning, jobguard.transformers
from jobguard.testing import FakeAttempt

data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 2

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x) - labels).sum()}

    def training_step(self, batch):
        return self(**batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(callback):  # the sanity check comes before the training
    loader = torch.utils.data.DataLoader(data)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[callback])
    trainer.fit(Model(), loader, loader)

def evaluate(callback):
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
    transformers.Trainer(Model(), arguments, eval_dataset=data, callbacks=[callback]).evaluate()

for module, use in ((jobguard.lightning, fit), (jobguard.transformers, evaluate)):
    class Own(module.GuardCallback):
        def __init__(self): ...

    with FakeAttempt() as attempt:
        use(Own())
    assert attempt.reports
"""


def test_a_subclass_that_skips_init_works_before_any_training(tmp_path):
    env = clean_environment(HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)

    ended = subprocess.run([sys.executable, "-c", SCRIPT], env=env, cwd=tmp_path, capture_output=True, text=True)

    assert ended.returncode == 0, ended.stderr
