"""Stop strings and thinking budgets, in each format of reasoning and on each protocol."""

import pytest

from tests.protocols.agents.test_chat import ASK, whole_and_streamed

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stage", ["think", "gemma 4", "harmony"], indirect=True)]

# What a model writes to open its reasoning, to close it, and then before its answer.
MARKUP = {
    "think": ("<think>", "</think>", "\n\n"),
    "gemma 4": ("<|channel>thought\n", "<channel|>", ""),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"),
}


@pytest.fixture
def markup(request):
    return MARKUP[request.node.callspec.params["stage"]]


def test_stops_apply_to_the_answer(client, messages_client, say, markup):
    opening, closing, gap = markup
    say(*[f"{opening}One. Two\nfinal.{closing}{gap}Dry. Wet"] * 4)
    stops = [".", "\n", "final"]
    for choice in whole_and_streamed(client, stop=stops):
        assert (choice.message.reasoning, choice.message.content) == ("One. Two\nfinal.", "Dry")
    assert client.responses.create(model="m", input="A", extra_body={"stop": stops}).output_text == "Dry"
    message = messages_client.messages.create(model="m", messages=ASK["messages"], max_tokens=99, stop_sequences=stops)
    assert (message.content[1].text, message.stop_sequence) == ("Dry", ".")


@pytest.mark.parametrize("constraint", [{}, {"guided_regex": "Dry"}], ids=["free", "constrained"])
def test_a_budget_closes_the_reasoning(client, say, markup, constraint):
    """Each digit is one token. The closing token takes the place of the last."""
    opening, closing, gap = markup
    for budget, written, kept in ((3, "1234", "123"), (0, "1", None), (3, f"12{closing}", "12")):
        say(f"{opening}{written}{gap}Dry")
        reply = client.chat.completions.create(**ASK, extra_body={"thinking_token_budget": budget} | constraint)
        assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (kept, "Dry")


def test_a_budget_waits_for_the_end_of_a_character_under_a_grammar(client, say, markup):
    say(f"{markup[0]}世1{markup[2]}Dry")
    reply = client.chat.completions.create(**ASK, extra_body={"thinking_token_budget": 1, "guided_regex": "Dry"})
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("世", "Dry")


def test_a_budget_has_a_name_in_each_protocol(client, messages_client, say, markup):
    say(*[f"{markup[0]}123{markup[2]}Dry"] * 3)
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = messages_client.messages.create(model="m", messages=ASK["messages"], max_tokens=99, thinking=thinking)
    assert (message.content[0].thinking, message.content[1].text) == ("12", "Dry")
    reply = client.chat.completions.create(**ASK, extra_body={"reasoning_budget_tokens": 2})
    assert reply.choices[0].message.reasoning == "12"
    hidden = {"thinking_token_budget": 2, "include_reasoning": False}
    response = client.responses.create(model="m", input="A", extra_body=hidden)
    assert ([item.type for item in response.output], response.output_text) == (["message"], "Dry")
    assert response.usage.output_tokens_details.reasoning_tokens > 2


def test_a_budget_leaves_an_answer_without_reasoning_alone(client, say, markup):
    say(markup[2].removeprefix("<|start|>assistant").strip() + "1234567890123")
    reply = client.chat.completions.create(**ASK, extra_body={"thinking_token_budget": 0})
    assert reply.choices[0].message.content == "1234567890123"
