"""Tasks for jobs that a test must have time to signal, or must see fail."""

import os
import time

from training.tasks import SupervisedFineTuning


class Slow(SupervisedFineTuning):
    def divisor(self, step):
        time.sleep(0.5)
        return super().divisor(step)


class FailsOnRank1(SupervisedFineTuning):
    def divisor(self, step):
        if os.environ["SLURM_PROCID"] == "1":
            raise ValueError("the first cause")
        return super().divisor(step)
