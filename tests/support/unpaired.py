"""A task as a user would add it: single answers that are marked good or bad. It is KTO without its baseline."""

from dataclasses import replace

import torch

from conf.errors import UserError
from conf.tasks import PolicyConfig
from conf.values import Positive
from training.policy import PolicyTask
from training.tasks import Scored


class UnpairedConfig(PolicyConfig):
    beta: Positive

    def check(self, settings):
        super().check(settings)
        if self.beta > 10:
            raise UserError("task.beta is too large.")


class Unpaired(PolicyTask):
    spec = replace(PolicyTask.spec, reads="prompt", metrics=("agreement",))

    def __init__(self, beta):
        self.beta = beta

    def samples(self, conversation, encoder):
        answer = encoder.chat.tokenizer.encode(conversation.columns["answer"], add_special_tokens=False)
        return [encoder.encode_prompt(conversation).followed_by(answer)]

    def steps(self, feed, start):
        def signs(batch):
            return torch.tensor([2.0 * feed.schedule.dataset.read(row).columns["good"] - 1 for row in batch.rows])

        for step in feed.steps(start):
            with self.as_reference():
                batches = self.noting_log_probs("reference", step.batches)
            yield step._replace(batches=[batch.noting(signs=signs(batch)) for batch in batches])

    def divisor(self, step):
        return len(step.sizes)

    def loss(self, predictions, batch):
        leads = batch.notes["signs"] * batch.sum_by_sample(predictions.log_probs() - batch.notes["reference"])
        return Scored(torch.sigmoid(-self.beta * leads).sum(), ((leads > 0).float().sum(),))
