"Products in eight bits must be near those of float32, and the same on every processor."

import json

import numpy as np
import pytest
import scipy.linalg
import torch
from test_narrow import IDS, saved

from ncm_lib.core.models import load_model, narrow, rounded
from ncm_lib.core.models.loaded import checksums
from ncm_lib.core.models.trees import Tree
from ncm_lib.core.models.upper import Upper
from ncm_lib.core.settings import dtype_for, load_settings

ROUTES = sorted({(False, False), (rounded.HAS_AVX2, False), (rounded.HAS_AVX2, rounded.HAS_VNNI)})


def rounded_layer(width=192, height=300, seed=0):
    torch.manual_seed(seed)
    return rounded.RoundedLinear(torch.nn.Linear(width, height).requires_grad_(False))


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("avx2", "vnni"), ROUTES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 192), (7, 192), (300, 2048), (5, 7), (2, 1)])
def test_a_product_is_that_of_the_rounded_rows_in_exact_integers(avx2, vnni, tokens, width, monkeypatch):
    monkeypatch.setattr(rounded, "HAS_AVX2", avx2)
    monkeypatch.setattr(rounded, "HAS_VNNI", vnni)
    layer, inputs = rounded_layer(width), torch.randn(tokens, width)
    (rows, steps), (weights, weight_steps) = rounded.round_rows(inputs), rounded.round_rows(layer.weight)
    expected = (rows.long() @ weights.long().T) * steps * weight_steps.T + layer.bias
    torch.testing.assert_close(layer(inputs), expected)


def test_no_pair_of_weights_can_overflow_16_bits_once_its_excess_is_split_off():
    weights = torch.cartesian_prod(*[torch.arange(-127, 128)] * 2)
    safe = weights.to(torch.int8)
    excess_of = rounded.split_off_excess(safe)
    extremes = torch.tensor([[1.0, 1], [1, 255], [255, 1], [255, 255]])
    assert (extremes @ safe.float().T).abs().max() < 2**15
    assert torch.equal(extremes @ safe.float().T + excess_of(extremes), extremes @ weights.float().T)


@pytest.mark.parametrize(("width", "group"), [(192, 64), (80, 16), (7, 1)])
def test_rounding_moves_no_mixed_entry_by_more_than_half_a_step(width, group):
    rows = np.random.default_rng(width).standard_t(2, size=(20, width)).astype(np.float32)
    mixed = rows @ np.kron(np.eye(width // group), scipy.linalg.hadamard(group)) / np.sqrt(group)
    whole, steps = (each.numpy() for each in rounded.round_rows(torch.tensor(rows)))
    assert (abs(whole).max(1) == 127).all()
    assert (abs(whole - mixed / steps) < 0.501).all()


def test_a_huge_entry_spoils_neither_its_own_row_nor_another_and_zeros_stay_zeros():
    layer, inputs = rounded_layer(), torch.randn(3, 192)
    alone = layer(inputs[:1])
    inputs[1, 5], inputs[2] = 1e4, 0
    found, exact = layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    torch.testing.assert_close(found[:1], alone)
    assert max(map(relative_error, found[:2], exact[:2])) < 0.02
    assert torch.equal(found[2], layer.bias)


def test_changed_weights_are_rounded_again():
    layer, inputs = rounded_layer(), torch.randn(3, 192)
    before = layer(inputs) - layer.bias
    layer.weight.mul_(-2)
    torch.testing.assert_close(layer(inputs) - layer.bias, -2 * before)


@pytest.mark.parametrize("family", ["SmolLM3", "Olmo2"])
def test_a_model_keeps_its_weights_and_its_gradients(family, tmp_path, monkeypatch):
    monkeypatch.setattr(narrow, "LARGE", 0)
    folder = saved(tmp_path, family)
    exact, rough = (load_model(folder, device="cpu", dtype=dtype) for dtype in ("float32", "int8"))
    assert 0 < relative_error(rough.network(IDS).logits, exact.network(IDS).logits) < 0.05
    assert checksums(exact.network) == checksums(rough.network)
    with rounded.exact_products(rough.network):
        torch.testing.assert_close(rough.network(IDS).logits, exact.network(IDS).logits)
    assert not torch.allclose(rough.network(IDS).logits, exact.network(IDS).logits, atol=1e-4)
    gradients = []
    for model in (exact, rough):
        embedded = model.network.get_input_embeddings()(IDS).requires_grad_()
        gradients += torch.autograd.grad(model.network(inputs_embeds=embedded).logits.square().mean(), embedded)
    torch.testing.assert_close(*gradients)


def test_rounding_noise_does_not_cost_a_model_its_trees(monkeypatch):
    def noisy(weight):
        return lambda rows: 1e3 * torch.randn(len(rows), len(weight))

    monkeypatch.setattr(rounded, "_product_with", noisy)
    model = load_model("tiny", device="cpu", dtype="int8")
    assert Tree(model).window == Upper(model, 1).window == np.inf


def test_only_wide_models_are_rounded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 2048}))
    settings = load_settings("smoke", "dtype=int8 device=cpu".split())
    assert [dtype_for(name, settings) for name in ("tiny", str(tmp_path))] == ["float32", "int8"]
