"""One chat: asks the model, and keeps the conversation whatever becomes of an answer."""

import contextlib
import random

from outlast.cli.chat.conversation import Question, Turn, messages_of, newer_half, without_images
from outlast.cli.chat.display import Display
from outlast.cli.chat.model import Model, Part, TooLongError
from outlast.common.errors import InvalidInputError


class Session:
    def __init__(self, model: Model, display: Display, system_prompt: str | None, seed: int | None) -> None:
        self.model, self.display, self.system_prompt = model, display, system_prompt
        self._seeds = random.Random(seed)  # a server's own seeds would repeat after each of its starts
        self._turns: list[Turn] = []
        self._images: list[Part] = []  # for the next message
        self._unanswered: Question | None = None  # kept out of the turns, where it could get every later one refused

    def clear(self) -> None:
        self._turns, self._images, self._unanswered = [], [], None

    def switch(self, name: str) -> None:
        self.model.switch(name)
        self.display.status(f"The chat goes on with {self.model.name}.")
        questions = [self._unanswered, *(turn.question for turn in self._turns)]
        if self.model.takes_images is False and (self._images or any(isinstance(each, list) for each in questions)):
            self.display.note(f"{self.model.name} takes text only, so it will not see the images.")

    def attach(self, typed: str) -> None:
        """Adds the images that `typed` names to the next message. Any other text in it is that message."""
        from outlast.cli.chat import attachments  # NumPy and Pillow, which a chat without images never waits for

        if self.model.takes_images is False:
            raise InvalidInputError(f"{self.model.name} takes text only.")
        found = attachments.find_images(typed)
        paths = found.images or [attachments.path_of(typed)]
        self._images += [self.model.image_part(attachments.read_image(path)) for path in paths]
        if found.images and found.text:
            self.say(found.text)
        else:
            self.display.status(f"Your next message will have {', '.join(path.name for path in paths)}.")

    def say(self, text: str) -> None:
        if self.model.takes_images:
            text = self._attach_named_images(text)
        images, self._images = self._images, []
        self._unanswered = [*images, {"type": "text", "text": text}] if images else text
        self._ask(self._unanswered, self._turns)

    def retry(self) -> None:
        """Asks the last question again. Its earlier answer stays until a new one has begun."""
        if self._unanswered:
            self._ask(self._unanswered, self._turns)
        elif self._turns:
            *earlier, last = self._turns
            self._ask(last.question, earlier, needs_room=self._has_filled_context(last))
        else:
            raise InvalidInputError("Nothing has been asked yet.")

    def _attach_named_images(self, text: str) -> str:
        from outlast.cli.chat import attachments

        found = attachments.find_images(text)
        self._images += [self.model.image_part(attachments.read_image(path)) for path in found.images]
        for path in found.images:
            self.display.status(f"Attached {path}.")
        for word in found.missing:
            self.display.note(f"There is no file {word}, so it is sent as text.")
        return found.text or "Describe this image."

    def _ask(self, question: Question, earlier: list[Turn], *, needs_room: bool = False) -> None:
        turn, seen, is_kept = Turn(question), newer_half(earlier) if needs_room else earlier, False
        try:
            while not is_kept:
                try:
                    self._answer(turn, seen)
                    is_kept = True
                except TooLongError:
                    if not seen:
                        raise
                    seen = newer_half(seen)
        except KeyboardInterrupt:
            is_kept = self._unanswered is not None  # and otherwise the question still has its earlier answer
            self.display.status("Stopped.")
            raise
        finally:
            if is_kept or turn.has_begun:
                self._turns, self._unanswered = [*seen, turn], None
                if dropped := len(earlier) - len(seen):
                    oldest = "question" if dropped == 1 else f"{dropped} questions"
                    self.display.note(f"The context was full, so the model has forgotten the oldest {oldest}.")
        self._report(turn)

    def _answer(self, turn: Turn, seen: list[Turn]) -> None:
        messages = messages_of(self.system_prompt, seen, turn.question)
        if self.model.takes_images is False:  # after /model, since one earlier image would get every message refused
            messages = list(map(without_images, messages))
        deltas = self.model.answer(messages, self._seeds.getrandbits(31))
        with self.display.answering() as show, contextlib.closing(deltas):
            for delta in deltas:
                turn.add(delta)
                show(delta)

    def _has_filled_context(self, turn: Turn) -> bool:
        limit = self.model.context_length
        return turn.finish_reason == "length" and bool(turn.usage and limit and sum(turn.usage) >= limit)

    def _report(self, turn: Turn) -> None:
        if self._has_filled_context(turn):
            way_on = "/retry makes room and asks again" if len(self._turns) > 1 else "Ask for a shorter one"
            self.display.note(f"The answer has filled the context. {way_on}.")
        elif turn.finish_reason == "length":
            self.display.status("The answer has reached its limit of tokens.")
        if turn.usage:
            speed, limit = turn.tokens_per_second, self.model.context_length
            figures = [f"{turn.usage.completion_tokens:,} token{'s' * (turn.usage.completion_tokens != 1)}"]
            figures += [f"{speed:,.1f} tokens/s"] if speed else []
            figures += [f"{min(sum(turn.usage) / limit, 1):.0%} of the context"] if limit else []
            self.display.status(", ".join(figures))
