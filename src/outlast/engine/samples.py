"""The usual search: `n` independent samples."""

from msgspec.structs import replace

from outlast.common.messages import Update
from outlast.engine.request import Branch
from outlast.outputs.choice import Choice, Wording


class Samples:
    def __init__(self, wording: Wording) -> None:
        rules = wording.rules
        self.choices = [Choice(wording) for _ in range(wording.params.n)]
        self._choice_of: dict[Branch, Choice] = {}
        for index, choice in enumerate(self.choices):
            prompt_logprobs = None if index else rules.prompt_logprobs  # once is enough
            branch = Branch(replace(rules, seed=(rules.seed + index) % 2**64, prompt_logprobs=prompt_logprobs))
            self._choice_of[branch] = choice

    def next_round(self) -> list[Branch]:
        return [branch for branch, choice in self._choice_of.items() if not choice.mark.finish_reason]

    def take(self, branch: Branch, update: Update) -> bool:
        choice = self._choice_of[branch]
        for at, token_id in enumerate(update.token_ids):
            score = update.scores[at] if update.scores else None
            choice.append(token_id, score, last=update.finished and at == len(update.token_ids) - 1)
            if choice.mark.finish_reason:
                return True
        return False

    def abort(self) -> None:
        for choice in self.choices:
            choice.abort()
