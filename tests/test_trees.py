"A tree of prompts gives what Hugging Face gives for each text alone."

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ncm_lib.core.errors import NcmError
from ncm_lib.core.models import LanguageModel, load_model
from ncm_lib.core.models.generation import Generator
from ncm_lib.core.models.trees import Prompter, Query, Shift, Tree


@torch.no_grad()
def plain(model, context, option):
    log_p = model.network(torch.tensor([[*context, *option]])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    return log_p[range(len(option)), option].sum().item()


def agree(tree, queries):
    for query, reading in zip(queries, tree(queries), strict=True):
        expected = [plain(tree.model, query.context, option) for option in query.options]
        np.testing.assert_allclose(reading.log_p, expected, atol=1e-4)


TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=6)
QUERIES = st.lists(st.builds(Query, TOKENS, st.lists(TOKENS, max_size=2), st.just({}), st.just(())), max_size=4)


@given(QUERIES, QUERIES, st.integers(1, 12), st.integers(1, 30))
def test_sharing_batching_and_forgetting_are_invisible(tiny, first, second, batch_tokens, most):
    tree = Tree(tiny, (), batch_tokens, most)
    agree(tree, first)
    agree(tree, second + first)


def test_every_architecture_reads_short_and_long_texts(model):
    tree = Tree(model)
    assert tree.window > 0
    for length in (6, 40):  # Gemma's sliding window is 16
        agree(tree, [Query([*range(3, length), last], [[5, 6], [7]]) for last in (50, 51)])


def test_a_model_without_position_ids_takes_the_slow_path(tiny):
    torch.manual_seed(0)
    network = transformers.BloomForCausalLM(
        transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=2, n_head=2)
    )
    tree = Tree(LanguageModel("alibi", network.eval(), None, None))
    assert tree.window == 0
    agree(tree, [Query([3, 4, 5], [[6, 7], [8]])])


def test_a_shift_lands_where_it_is_put_and_nowhere_else(tiny):
    tree, vector, ids = Tree(tiny, [0, 1]), torch.arange(32.0), list(range(10, 18))
    clean, shifted = tree(Query(ids, shifts=s, kept=range(8)) for s in ({}, {5: Shift(1, vector)}))
    expected = np.zeros((8, 2, 32))
    expected[5, 1] = vector
    np.testing.assert_allclose(shifted.streams - clean.streams, expected, atol=1e-4)
    states = tiny.network(torch.tensor([ids]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(clean.streams[:, 1], states[2][0], atol=1e-5)


def test_a_prompt_has_one_start_token_and_a_limit(tiny):
    ask = Prompter(tiny, [("One?", " Yes")])
    assert ask("Two?").context.count(tiny.tokenizer.bos_token_id) == 1
    with pytest.raises(NcmError, match="at most"):
        Tree(tiny)([ask("x " * 3000, options=["a"])])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_questioned_model_is_freed_without_the_garbage_collector(dtype):
    load_model("tiny")  # the first load's imports hold frames of their own
    gc.disable()
    try:
        model = load_model("tiny", dtype=dtype)
        network = weakref.ref(model.network)
        query = Prompter(model)("Is it?", options=[" Yes", " No"])
        Tree(model)([query])
        Generator(model)([list(query.context)], 2)
        del model
        assert network() is None
    finally:
        gc.enable()


def test_samples_of_one_prompt_share_its_pass_and_not_its_luck(tiny):
    prompts = [tiny.encode.prompt(text) for text in ("One?", "A longer one?")]
    assert [[r.ids for r in each] for each in Generator(tiny, samples=2)(prompts, 5)] == [
        [reply.ids] * 2 for (reply,) in Generator(tiny)(prompts, 5)
    ]
    assert len({tuple(r.ids) for r in Generator(tiny, temperature=1, samples=4)(prompts, 5)[0]}) > 1
