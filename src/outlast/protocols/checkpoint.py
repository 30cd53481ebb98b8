"""What a later server needs, beside a request's body, to go on with the very same request."""

from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from outlast.common.errors import EngineGenerateError
from outlast.engine.stream import Stream
from outlast.frontend.request import PreparedRequest, Prompt


class CannotResumeError(EngineGenerateError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The response was begun under another model or release, and cannot go on: {cause}.")


@dataclass
class Checkpoint:
    """A new request fills an empty one. Preparing the body again would not do, for the reasons beside the fields."""

    text: str | None = None  # a chat template may hold today's date
    cuts: list[int] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)  # a URL may give another image, or none
    seed: int = 0  # the engine picks one if the body has none
    prompt_token_ids: list[int] = field(default_factory=list)
    answer_so_far: list[int] = field(default_factory=list)

    def note(self, prompt: Prompt, stream: Stream) -> None:
        request = stream.request.input
        assert isinstance(request, PreparedRequest)
        self.text, self.cuts, self.images = prompt.text, list(prompt.cuts), list(prompt.images)
        self.seed, self.prompt_token_ids = request.sequence.seed, array("i", request.token_ids).tolist()

    def restore_prompt(self, prompt: Prompt) -> None:
        if self.text is not None:
            prompt.text, prompt.cuts, prompt.images = self.text, self.cuts, self.images

    def restore_request(self, request: PreparedRequest, vocab_size: int) -> PreparedRequest:
        if self.text is None:
            return request
        if array("i", request.token_ids).tolist() != self.prompt_token_ids:
            raise CannotResumeError("its prompt now has other tokens")
        if max(self.answer_so_far, default=0) >= vocab_size:
            raise CannotResumeError("the vocabulary lacks some of its tokens")
        # A search among several sequences runs again, since its answer says too little about the others.
        is_search = request.output.width > 1 or request.output.is_beam_search
        sequence = replace(request.sequence, seed=self.seed)
        return replace(request, sequence=sequence, answer_so_far=() if is_search else tuple(self.answer_so_far))
