"Our generation loop and the tap, against Hugging Face's own generate."

from random import Random

import pytest
import torch

from ncm_lib.core.models.cache import closing_gaps
from ncm_lib.core.models.generation import Generator, replay
from ncm_lib.core.models.hooks import hooked
from ncm_lib.core.models.tap import shifted, tapped

QUESTIONS = ["Name a metal.", "Name a gas, and say why you chose it.", "Hi", "What is two and two?"]


def peer(model, prompt, **options):
    ids = torch.tensor([prompt])
    output = model.network.generate(ids, attention_mask=ids >= 0, max_new_tokens=7, pad_token_id=1, **options)
    return output[0, len(prompt) :].tolist()


def test_replies_and_their_record_equal_one_plain_pass(model):
    prompts, generate = (
        [model.encode.prompt(question) for question in QUESTIONS],
        Generator(model, [0, 1], batch_rows=3),
    )
    for prompt, (reply,) in zip(prompts, generate(prompts, 7), strict=True):
        expected, n = peer(model, prompt), len(reply.ids)
        assert reply.ids == expected[:n] and (n == 7 or generate._stops(reply, expected[n]))
        output = model.network(torch.tensor([prompt + reply.ids]), output_hidden_states=True)
        streams = torch.stack(output.hidden_states[1:3], dim=2)[0, len(prompt) - 1 :]
        torch.testing.assert_close(torch.stack(reply.streams), streams, atol=1e-4, rtol=1e-4)
        predicted = torch.distributions.Categorical(logits=output.logits[0, len(prompt) - 1 : -1])
        assert reply.surprise == pytest.approx((-predicted.log_prob(torch.tensor(reply.ids))).tolist(), abs=1e-4)
        assert reply.entropy == pytest.approx(predicted.entropy().tolist(), abs=1e-4)


@pytest.mark.parametrize("everywhere", [False, True])
def test_steering_is_the_same_batched_cached_or_not(model, everywhere):
    prompts, vector = [model.encode.prompt(question) for question in QUESTIONS], torch.linspace(-1, 1, 32) / 10
    shifts = (torch.tensor([0.0, 1, 5])[:, None, None] * vector).expand(4, 3, 1, 32)
    replies = Generator(model, [1], batch_rows=7, everywhere=everywhere)(prompts, 7, shifts)
    for prompt, variants in zip(prompts, replies, strict=True):
        assert variants[0].ids == peer(model, prompt)[: len(variants[0].ids)]
        for shift, reply in zip(shifts[0], variants, strict=True):
            with shifted(model, {1: shift[0]}, everywhere):
                cached, uncached = peer(model, prompt), peer(model, prompt, use_cache=False)
            assert cached == uncached and reply.ids == cached[: len(reply.ids)]
    assert any(each[0].ids != each[2].ids for each in replies)


@pytest.mark.parametrize(("everywhere", "moved"), [(False, [0, 0, 0, 0, 1]), (True, [0, 0, 0, 1, 1])])
def test_an_edit_moves_the_stream_by_its_vector_and_spares_the_start(tiny, everywhere, moved):
    inputs = {"input_ids": torch.tensor([[1, 1, 0, 50, 60]]), "attention_mask": torch.tensor([[0, 0, 1, 1, 1]])}
    seen = []
    with tiny.blocks[2].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        tiny.network(**inputs)
        with shifted(tiny, {1: torch.ones(32)}, everywhere):
            tiny.network(**inputs)
    torch.testing.assert_close((seen[1] - seen[0])[0], torch.tensor(moved).float()[:, None].expand(5, 32))


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_tap_follows_only_the_latest_generation(tiny, use_cache):
    prompt = tiny.encode.prompt(QUESTIONS[0])
    with tapped(tiny, [1]) as tap:
        peer(tiny, tiny.encode.prompt(QUESTIONS[1]), use_cache=use_cache)
        tokens = peer(tiny, prompt, use_cache=use_cache)
    assert torch.cat(tap.tokens).tolist() == [prompt[-1], *tokens[:-1]] and len(tap.streams) == len(tokens)


def test_a_given_answer_is_scored_like_the_librarys_loss(model):
    (reply,), item = replay(model, [0], [("Name a metal.", "Iron.")]), model.encode("Name a metal.", "Iron.")
    loss = model.network(torch.tensor([item.ids]), labels=torch.tensor([[-100] * item.start + reply.ids])).loss
    assert sum(reply.surprise) / len(reply.ids) == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("start_too", [False, True])
@pytest.mark.parametrize("sizes", [[1.0, 1, 1, 1], [1.0, -1, 2, 0]])
def test_a_shared_opening_changes_no_reply_that_is_steered_everywhere(model, start_too, sizes):
    opening = "Read the next request with care, and then answer it in a few words. "
    prompts = [model.encode.prompt(opening + question) for question in QUESTIONS]
    shifts = torch.outer(torch.tensor(sizes), torch.tensor([0.1, 0.5]))[..., None, None] * torch.linspace(-1, 1, 32)
    generate = Generator(model, [1], everywhere=True, start_too=start_too)
    for prompt, own, variants in zip(prompts, shifts, generate(prompts, 5, shifts), strict=True):
        for shift, reply in zip(own, variants, strict=True):
            vectors = shift[0].expand(len(prompt) + len(reply.ids), 32).clone()
            vectors[0] *= start_too
            with hooked(model, {1: vectors.add}):
                logits = model.network(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
            assert reply.ids == logits.argmax(1).tolist()
            assert reply.surprise == pytest.approx((-logits.log_softmax(1).amax(1)).tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_closing_gaps_keeps_every_row_and_moves_the_fewest(seed):
    going = sorted(Random(seed).sample(range(30), 6 * seed))
    order = closing_gaps(going)
    assert sorted(order) == going
    assert sum(row != place for place, row in enumerate(order)) == sum(row >= len(going) for row in going)


def test_rows_that_end_early_do_not_disturb_the_others(model, monkeypatch):
    monkeypatch.setattr(Generator, "_stops", lambda self, reply, token: token % 4 == 0)
    prompts = [model.encode.prompt(f"{number} {question}") for number in range(3) for question in QUESTIONS]
    generate = Generator(model, [1])
    for prompt, (together,) in zip(prompts, generate(prompts, 7), strict=True):
        ((alone,),) = generate([prompt], 7)
        assert together.ids == alone.ids
        torch.testing.assert_close(together.streams, alone.streams, atol=1e-4, rtol=1e-4)
