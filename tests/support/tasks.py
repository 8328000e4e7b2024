"""Tasks for jobs that a test must have time to signal, or must see fail."""

import os
import time

from conf.tasks import TaskSpec
from tests.support.unpaired import Unpaired
from training.dpo import Dpo
from training.grpo import Grpo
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


class BareDpo(Dpo):
    pass


class BareGrpo(Grpo):
    pass


class ReadsText(SupervisedFineTuning):
    def samples(self, conversation, encoder):
        return super().samples(conversation, encoder)


class CountsItsSteps(SupervisedFineTuning):
    def steps(self, feed, start):
        return (step._replace(metrics={"rows": len(step.sizes)}) for step in feed.steps(start))


class ForgetsItsMetric(SupervisedFineTuning):
    spec = TaskSpec(metrics=("nll",))


class ForgetsItsReference(Unpaired):
    spec = TaskSpec(reads="prompt", metrics=("agreement",), dropout=False)
