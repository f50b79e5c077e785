import json

import pytest

import kzoo
from kzoo.data.parallel_cache import held_out_pairs
from kzoo.io import ParallelText, ReadOptions, read_inputs

TALKS = [["Hi.", "Hello!", "Tea?", "Yes, please."], ["Bye.", "So long."]]
PAIRS = [("Hi.", "Hello!"), ("Hi.\nHello!", "Tea?"), ("Hello!\nTea?", "Yes, please."), ("Bye.", "So long.")]
FORMS = {
    "daily.txt": lambda turns: " __eou__ ".join(turns) + " __eou__",
    "arrays.jsonl": json.dumps,
    "named.jsonl": lambda turns: json.dumps({"id": 1, "act": [1] * len(turns), "dialog": turns}),
    "only.json": lambda turns: json.dumps({"chat": turns}),
    "speakers.jsonl": lambda turns: json.dumps(
        {"turns": [{"speaker": "AB"[n % 2], "text": x} for n, x in enumerate(turns)]}
    ),
}


def read(path, text, **options):
    path.write_bytes(text.encode())
    return ParallelText(path, options=ReadOptions(**options))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_as_windows_saves_it(name, tmp_path):
    text = read(tmp_path / name, "\ufeff" + "\r\n\r\n".join(map(FORMS[name], TALKS)), turns=2)
    assert list(text) == PAIRS and text.turns == 2
    assert [row.text for row in read_inputs(tmp_path / name, turns=2)] == ["Tea?\nYes, please.", "", "Bye.\nSo long."]


@pytest.mark.parametrize("text", [json.dumps(TALKS), json.dumps(TALKS, indent=1), ",\n".join(map(json.dumps, TALKS))])
def test_an_array_of_dialogues(text, tmp_path):
    assert list(read(tmp_path / "a.json", text, turns=2)) == PAIRS
    assert [row.text for row in read_inputs(tmp_path / "a.json", turns=1)] == ["Yes, please.", "So long."]


def test_only_an_assistants_turns_are_targets(tmp_path):
    roles = ["system", "user", "assistant", "user", "Assistant"]
    messages = [
        {"role": role, "content": x}
        for role, x in zip(roles, ["Be kind.", "Hi.", "Hello!", "Tea?", "Yes,\nplease."], strict=True)
    ]
    for line in ({"messages": messages}, messages):
        assert list(read(tmp_path / "chat.jsonl", json.dumps(line))) == [("Hi.", "Hello!"), ("Tea?", "Yes, please.")]


def test_what_has_no_reply_is_reported(tmp_path, caplog):
    assert list(read(tmp_path / "a.jsonl", '["a", "b"]\n["alone"]\n["cut", \n')) == [("a", "b")]
    assert "line 2 (no reply)" in caplog.text and "line 3 (not a JSON array)" in caplog.text
    with pytest.raises(kzoo.InputError, match="no pair"):
        read(tmp_path / "b.txt", "alone __eou__")


def test_a_dialogue_with_a_summary_is_a_pair(tmp_path):
    text = read(tmp_path / "a.json", json.dumps([{"dialogue": ["A: Hi", "B: Bye"], "summary": "Brief."}]))
    assert list(text) == [("A: Hi B: Bye", "Brief.")] and text.turns is None


def test_whole_dialogues_are_held_out(tmp_path):
    lines = (json.dumps([f"{talk} {turn}" for turn in range(5)]) for talk in range(100))
    held = held_out_pairs(read(tmp_path / "a.jsonl", "\n".join(lines)))
    assert len(held) == 5 * 4 and len({source.split()[0] for source, _ in held}) == 5


def test_dailydialog(data_dir):
    assert len(list(ParallelText(data_dir / "dailydialog/dialogues_validation.txt"))) == 8069 - 1000
