"""The conversation that a row's columns make, in files that pandas wrote."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast import InvalidInputError
from outlast.jobs.columns.cells import nested
from outlast.jobs.columns.layout import Layout
from outlast.jobs.dataset import Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def sharegpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


SYSTEM, TASK, TEXT = "Be brief.", 'Translate "it" to French', "It's morning"
ASKED = f"{TASK}\n{TEXT}"
WHOLE = turns(("system", SYSTEM), ("user", "Hi"), ("assistant", "Salut"), ("user", ASKED))
LAYOUTS = {
    "alpaca": {"system": SYSTEM, "instruction": TASK, "input": TEXT, "output": "Matin", "history": [["Hi", "Salut"]]},
    "dolly": {"System Prompt": SYSTEM, "Instruction": TASK, "Context": TEXT, "History": WHOLE[1:3]},
    "swift": {"system": SYSTEM, "query": ASKED, "response": "Matin", "history": [["Hi", "Salut"]]},
    "sharegpt": {
        "system": SYSTEM,
        "conversations": sharegpt(("human", "Hi"), ("gpt", "Salut"), ("human", ASKED), ("gpt", "Matin")),
    },
    "pairs": {"system": SYSTEM, "conversation": turns(("Hi", "Salut"), (ASKED, "Matin"), keys=("human", "assistant"))},
    "messages": {"system": "The conversation's own wins.", "messages": WHOLE},
    "prompt": {"system": SYSTEM, "prompt": WHOLE[1:]},
}
WRITERS = {
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "repr.csv": lambda frame, path: frame.to_csv(path),
    "json.tsv": lambda frame, path: frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(
        path, sep="\t"
    ),
    # What Hugging Face datasets' to_csv does. Arrow turns lists into NumPy's arrays.
    "numpy.csv": lambda frame, path: pa.Table.from_pandas(frame).to_pandas().to_csv(path),
    "a.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "a.xlsx": lambda frame, path: frame.to_excel(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_whole_conversation(tmp_path, name):
    for columns in LAYOUTS.values():
        WRITERS[name](pd.DataFrame([columns]), tmp_path / name)
        dataset = Dataset(tmp_path / name, BatchOptions())
        assert [dataset.layout.question(row).messages for row in dataset.rows()] == [WHOLE], columns


def layout_of(columns, is_json=False, **options):
    return Layout(columns, BatchOptions(**options), is_json=is_json), Row("", columns, 0)


def messages(columns, **options):
    layout, row = layout_of(columns, **options)
    return layout.question(row).messages


QUOTING = '[{"role": "user", "content": "a"}] Is this valid JSON?'


@pytest.mark.parametrize(
    ("columns", "options", "text"),
    [
        ({"instruction": "a", "input": "b"}, {"prompt_column": "Instruction"}, "a\nb"),
        ({"instruction": "a", "input": float("nan"), "system": " ", "history": "[]"}, {}, "a"),
        ({"instruction": "", "input": "b"}, {}, "b"),
        ({"prompt": "whole", "instruction": "a", "input": "b"}, {}, "whole"),
        ({"prompt": "a", "instruction": "b", "system": "c"}, {"ignore_columns": ["Prompt", "system"]}, "b"),
        ({"prompt": QUOTING}, {}, QUOTING),
        ({"prompt": '[{"value": 1}]'}, {}, '[{"value": 1}]'),
        ({"prompt": "[INST] a"}, {}, "[INST] a"),
        ({"prompt": json.dumps(WHOLE)}, {"is_json": True}, json.dumps(WHOLE)),
        ({"prompt": json.dumps(WHOLE)}, {"raw_prompts": True}, json.dumps(WHOLE)),
    ],
)
def test_one_users_message(columns, options, text):
    assert messages(columns, **options) == turns(("user", text))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"prompt": json.dumps(WHOLE)[:-9]}, "prompt is not valid JSON"),
        ({"prompt": "a", "history": "of Rome"}, "history must be a list"),
        ({"prompt": "a", "history": [["b"]]}, "pairs"),
        ({"instruction": "a", "input": ["b"]}, "input must be a string"),
        ({"conversations": sharegpt(("Alice", "a"))}, "from must be one of"),
        ({"messages": [{"role": "user", "text": "a"}]}, "content or value"),
        ({"conversations": sharegpt(("gpt", "a"))}, "nothing to answer"),
    ],
)
def test_a_part_that_cannot_be_read_fails_the_row(columns, cause):
    with pytest.raises(InvalidInputError, match=cause):
        messages(columns)


def test_sharegpts_calls_and_tools_take_openais_form():
    call, tool = {"name": "age", "arguments": {"of": "Rome"}}, {"name": "age", "parameters": {}}
    stored = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "2778")]
    layout, row = layout_of({"conversations": sharegpt(*stored, stored[1]), "tools": json.dumps([tool])})
    _, calling, result = layout.question(row).messages
    assert calling["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": call}]
    assert (calling["role"], result["role"], result["content"]) == ("assistant", "tool", "2778")
    assert layout.tools(row) == [{"type": "function", "function": tool}]


def test_media_that_the_model_would_not_get_fail_the_row():
    layout, row = layout_of({"images": "[]", "image": "['a.png' 'b.png']"})
    assert layout.images(row, has_vision=True) == ["a.png", "b.png"]
    for name in ("image", "images", "video", "audios"):
        layout, row = layout_of({name: "a"})
        with pytest.raises(InvalidInputError, match=f"{name}.*--ignore-columns"):
            layout.images(row, has_vision=False)


@settings(max_examples=60)
@given(st.lists(st.lists(st.text("a1 '\"\\\n[]{},é") | st.just("array(x, dtype=object)"), min_size=1), min_size=1))
def test_what_python_and_numpy_print_comes_back(lists):
    [arrays] = pa.array([lists]).to_pandas()
    assert nested("", repr(lists)) == nested("", str(arrays)) == lists
