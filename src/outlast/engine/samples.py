"""The usual search: independent samples, of which `n` are returned."""

from msgspec.structs import replace

from outlast.common.messages import Update
from outlast.engine.request import Branch
from outlast.outputs.choice import Choice, Wording


class Samples:
    def __init__(self, wording: Wording) -> None:
        self._n, width = wording.params.n, wording.params.width
        rules = wording.rules
        if width > self._n and rules.logprobs is None:
            rules = replace(rules, logprobs=0)
        self._choice_of: dict[Branch, Choice] = {}
        for index in range(width):
            prompt_logprobs = None if index else rules.prompt_logprobs  # once is enough
            branch = Branch(replace(rules, seed=(rules.seed + index) % 2**64, prompt_logprobs=prompt_logprobs))
            self._choice_of[branch] = Choice(wording)
        # The best are known only at the end, and text that was shown is never taken back.
        self.choices = list(self._choice_of.values()) if width == self._n else []

    def next_round(self) -> list[Branch]:
        branches = [branch for branch, choice in self._choice_of.items() if not choice.mark.finish_reason]
        if not branches:
            self._keep_best()
        return branches

    def take(self, branch: Branch, update: Update) -> bool:
        choice = self._choice_of[branch]
        for at, token_id in enumerate(update.token_ids):
            score = update.scores[at] if update.scores else None
            choice.append(token_id, score, last=update.finished and at == len(update.token_ids) - 1)
            if choice.mark.finish_reason:
                return True
        return False

    def abort(self) -> None:
        for choice in self._choice_of.values():
            choice.abort()
        self._keep_best()

    def _keep_best(self) -> None:
        if not self.choices:
            ranked = sorted(self._choice_of.values(), key=lambda choice: -choice.mark.cumulative_logprob)
            self.choices = ranked[: self._n]
