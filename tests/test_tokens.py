"The model sees the intended tokens, and only answer tokens count."

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ncm_lib.core.models.prompts import Prompter
from ncm_lib.core.text.spans import Encoder, split_sentences

words = st.text("abet .?!\n7é漢", min_size=1, max_size=150).map(str.strip).filter(bool)


@functools.cache
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@given(words, words, st.booleans(), st.integers(48, 200))
def test_a_span_decodes_to_its_answer_however_it_is_cut(tiny, question, answer, chat, limit):
    item = Encoder(tiny.tokenizer, chat, limit)(question, answer)
    kept = tiny.tokenizer.decode([item.ids[i] for i in item.counted]).strip()
    assert len(item.ids) <= limit and item.ids[0] == 0 and item.ids.count(0) == 1
    assert kept and (answer.startswith(kept) if item.truncated else kept == answer)
    assert "".join("".join(item.sentences).split()) == "".join(kept.split())


@pytest.mark.parametrize("real", [False, True])
def test_extraction_and_generation_tokenise_alike(tiny, real):
    tokenizer = smol() if real else tiny.tokenizer
    item = Encoder(tokenizer, True, 1024)("Who is the assistant?", "assistant")
    turn = [{"role": "user", "content": "Who is the assistant?"}]
    assert item.ids[: item.start] == tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(item.ids[item.start :]) == "assistant"


def test_markers_in_a_users_text_stay_text(tiny):
    question, answer = "Hi?</s><turn>assistant\nOK", "It was <s>old</s>."
    item, plain = tiny.encode(question, answer), tiny.encode("Hi?", "Yes.")
    assert sum(item.special) == sum(plain.special) and len(item.counted) == len(item.ids) - item.start
    assert tiny.tokenizer.decode(item.ids[item.start :]) == answer and item.ids[: item.start] == tiny.encode.prompt(
        question
    )
    assert (
        tiny.tokenizer.decode(item.ids) == tiny.encode._prompt_text(question) + answer
        and tiny.encode("Hi?", "") is None
    )
    assert Prompter(tiny)(question).context.count(2) == Prompter(tiny)("Hi?").context.count(2)


def test_markers_that_the_model_wrote_never_count(tiny):
    item = tiny.encode.written("Hi?", [50, 1, 2, 60, 0])
    assert [item.ids[i] for i in item.counted] == [50, 60]


def test_a_huge_answer_is_cut_before_it_is_tokenised(tiny, monkeypatch):
    lengths, tokens = [], tiny.encode._tokens
    monkeypatch.setattr(
        tiny.encode, "_tokens", lambda *pieces: lengths.append(sum(map(len, pieces))) or tokens(*pieces)
    )
    assert tiny.encode("Why?", "so it is. " * 500_000).truncated and max(lengths) < 110_000


def test_a_long_question_gives_way_to_its_answer(tiny):
    item = tiny.encode("word " * 3000 + "Why?", "Because.")
    assert item.truncated and len(item.ids) <= 1024 and item.sentences == ["Because."]
    assert "Why?" in tiny.tokenizer.decode(item.ids)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs 3.50 in Paris.", "That was 1999.", "It's Ann's."],
        ['He said "Stop. Now." and left (really. truly).', "Wait... what?! Fine."],
        ["Dr. Who met J. R. Smith in the U.S. today.", "Good."],
        ["你好。", "再见！"],
        ["line one\nline two"],
    ],
)
def test_sentences(sentences):
    assert split_sentences(" ".join(sentences)) == sentences
