"Cognitive models: likelihoods, fitting and discovery."

import functools
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.optimize import minimize
from scipy.special import expit, softmax

from ncm_lib.core.errors import NcmError
from ncm_lib.core.settings import load_settings
from ncm_lib.core.text.embeddings import load_embedder
from ncm_lib.human import discovery
from ncm_lib.human.choices.classics import kinley_trials
from ncm_lib.human.choices.mechanisms import (
    LOW_RATES,
    MECHANISMS,
    MENU,
    PUBLISHED,
    as_json,
    parameter_count,
    parse_model,
)
from ncm_lib.human.choices.paradigm import first_guess
from ncm_lib.human.discovery import IDEAS, Agents, likeness, log_appeal, priced, random_proposer, search
from ncm_lib.human.paradigms import pooled_discounting
from ncm_lib.human.support.files import read_kool
from ncm_lib.human.support.people import kinley_people, kool_groups, summary
from ncm_lib.human.tasks import discover
from ncm_lib.human.two_step import (
    MODULATED,
    PLANTED,
    TWO_STEP,
    TwoStepOptions,
    as_trials,
    behaviour_rows,
    fit_players,
    forecast,
    heldout_loss,
    planted_parameters,
    player_losses,
    simulate_games,
    simulated_plays,
    stay_probabilities,
    studies,
)

ONE, COMMON = np.eye(3)[:, :2], np.array([[0.7, 0.3], [0.3, 0.7]])  # ONE[-1] marks no option


def loss(p, values, choice, lapse=0):
    return -np.log((1 - lapse) * softmax(p["inverse_temperature"] * values)[choice] + lapse / 2)


def update(p, q1, q2, a, s, b, r, alpha):
    first, second = q2[s, b] - q1[a], r - q2[s, b]
    q1[a] += alpha * (first + expit(p["eligibility"]) * second)
    q2[s, b] += alpha * second
    return abs(second)


def slow_baseline(p, play):
    q1, q2, last, total, w = np.zeros(2), np.zeros((2, 2)), -1, 0, expit(p["planning"])
    for a, s, b, r in play[play[:, 0] >= 0]:
        total += loss(p, w * COMMON @ q2.max(1) + (1 - w) * q1 + np.tanh(p["stickiness"]) * ONE[last], a)
        last = a
        if b >= 0:
            total += loss(p, q2[s], b)
            update(p, q1, q2, a, s, b, r, expit(p["learning_rate"]))
    return total


def slow_behaviour_only(p, play):
    q1, q2, last, before, o, e, total = np.zeros(2), np.zeros((2, 2)), -1, (-1, -1, 0), 0, 0, 0
    for a, s, b, r in play:
        keep = (1 - expit(p["early_decay"])) * (1 - o * expit(p["miss_decay"]))
        q1, q2 = keep * q1, keep * q2
        w = expit(p["planning"] + p["planning:surprise"] * e + p["planning:any_miss"] * o)
        lapses = [expit(p[name] + p[f"{name}:any_miss"] * o) for name in ("first_lapse", "second_lapse")]
        if a >= 0:
            total += loss(p, w * COMMON @ q2.max(1) + (1 - w) * q1 + np.tanh(p["stickiness"]) * ONE[last], a, lapses[0])
            last = a
        if b >= 0:
            bonus = (np.tanh(p[f"repeat_{s}"]) + np.tanh(p[f"paid_repeat_{s}"]) * before[2]) * (
                not o and s == before[0]
            )
            total += loss(p, q2[s] + bonus * ONE[before[1]], b, lapses[1])
            e = update(p, q1, q2, a, s, b, r, expit(p["learning_rate"] + p["learning_rate:surprise"] * e))
        before, o = (s, b, r), b < 0
    return total


def slow_guided(p, play):
    q1, q2, counts, trace, recalled = np.zeros(2), np.zeros((2, 2)), np.ones((2, 2)), np.zeros((2, 2)), [(-1, 0)] * 2
    last, paid, n, o, f, v, total = -1, 0, 0, 0, 0, 0, 0
    for a, s, b, r in play:
        if a >= 0:
            seen = counts.sum(1)
            signals = {"uncertainty": (counts.prod(1) / (seen**2 * (seen + 1))).mean(), "volatility": v}
            signals |= {"run_length": n, "first_miss": o, "fatigue": f}
            w, lapse = (
                expit(p[q] + sum(p.get(f"{q}:{x}", 0) * signals[x] for x in signals)) for q in ("planning", "lapse")
            )
            stick = 1 + np.tanh(p["stickiness:run_length"]) * n + np.tanh(p["stickiness:last_reward"]) * paid
            values = w * counts / seen[:, None] @ q2.max(1) + (1 - w) * q1
            total += loss(p, values + np.tanh(p["stickiness"]) * stick * ONE[last], a, lapse)
            if b >= 0:
                bonus = (np.tanh(p["recall"]) + np.tanh(p["paid_recall"]) * recalled[s][1]) * ONE[recalled[s][0]]
                total += loss(p, q2[s] + bonus + np.tanh(p["trace"]) * trace[s], b, lapse)
            counts[a, s] += 1
            q1, q2 = (1 - expit(p["decay"])) * q1, (1 - expit(p["decay"])) * q2
        if b >= 0:
            e = update(p, q1, q2, a, s, b, r, expit(p["learning_rate"]))
            v, h = v + expit(p["volatility_rate"]) * (e - v), expit(p["trace_rate"] + p["trace_rate:error"] * e)
            trace[s], recalled[s] = (1 - h) * trace[s] + h * (2 * r - 1) * ONE[b], (b, r)
        n, last, paid, o = (a >= 0) * (n + 1 if a == last else 1), a, r, a < 0
        f += expit(p["fatigue_rate"]) * (o - f)
    return total


@pytest.mark.parametrize(
    ("name", "slow"), list(zip(PUBLISHED, [slow_baseline, slow_behaviour_only, slow_guided], strict=True))
)
def test_published_models_equal_their_equations(name, slow):
    model, plays = MODULATED.model(PUBLISHED[name]), simulated_plays(8, 150, seed=0)
    names = list(MODULATED.typical(model))
    theta = np.random.default_rng(0).normal(first_guess(MODULATED, model, 1).mean, 0.5, (8, len(names)))
    logits = theta - [2 * (each in LOW_RATES) for each in names]  # the paper's parameters
    expected = [slow(dict(zip(names, each, strict=True)), plays[..., i]) for i, each in enumerate(logits)]
    assert (plays[:, 0] < 0).any() and (plays[:, 2] < 0).sum() > (plays[:, 0] < 0).sum()
    np.testing.assert_allclose(np.nansum(player_losses(model, theta, plays), (0, 1)), expected, rtol=1e-8)


def test_the_joint_fit_reaches_what_scipy_and_a_loop_reach():
    plays, start = simulated_plays(3, 60, seed=1), np.array(list(TWO_STEP.baseline.values()))
    together = fit_players((), plays, 75, pooled=False)
    for i in range(3):

        def objective(x, i=i):
            p = dict(zip(TWO_STEP.baseline, x, strict=True))
            return slow_baseline(p, plays[..., i]) + ((x - start) ** 2).sum() / 800

        assert objective(together[i]) < minimize(objective, start, method="L-BFGS-B").fun + 0.05
    np.testing.assert_allclose(fit_players((), plays[..., [2]], 75, pooled=False)[0], together[2], atol=1e-3)


def test_planted_parameters_come_back():
    truth, found = planted_parameters(60, 0), fit_players(PLANTED, simulated_plays(60, 400, 0), 15)
    r = {name: np.corrcoef(x, y)[0, 1] for name, x, y in zip(TWO_STEP.typical(PLANTED), truth.T, found.T, strict=True)}
    assert min(r["inverse_temperature"], r["learning_rate"], r["stickiness"], r["familiarity"]) > 0.7
    assert found[:, 0].mean() == pytest.approx(truth[:, 0].mean(), rel=0.15)


def test_late_trials_never_reach_the_fit():
    plays, other, options = simulated_plays(10, 40, 0), simulated_plays(10, 40, 5), TwoStepOptions(fit_iterations=6)
    (early, late), (same, changed) = (forecast((), p, options) for p in (plays, np.vstack([plays[:30], other[30:]])))
    np.testing.assert_array_equal(early, same)
    assert len(early) == 30 and (np.nanmean(late, (0, 1)) != np.nanmean(changed, (0, 1))).all()


@settings(max_examples=20)
@given(st.frozensets(st.sampled_from(sorted(MECHANISMS))), st.integers(0, 99))
def test_any_model_simulates_and_a_silent_modulator_changes_nothing(model, seed):
    theta = np.random.default_rng(seed).normal(size=(3, parameter_count(model)))
    plays, more = simulate_games(model, theta, 15, seed), model | {"planning:surprise", "stickiness:last_rare"}
    losses = player_losses(model, theta, plays)
    assert (np.isnan(losses) == (plays[:, ::2] < 0)).all() and parse_model(f"So: {as_json(more)} Done.") == more
    np.testing.assert_allclose(player_losses(more, np.pad(theta, [(0, 0), (0, 2)]), plays), losses)


def test_the_search_for_any_paradigm_finds_a_habit_in_the_two_step_task():
    mechanisms = {name: MECHANISMS[name] for name in ("second_habit", "preference")}
    task = replace(TWO_STEP, trials=lambda: as_trials(simulated_plays(40, 60, 0)), mechanisms=mechanisms)
    assert discover(task, paradigm_iterations=6, paradigm_draws=16).mechanisms == ("second_habit",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class Model: pass", "no valid JSON"),
        ('{"mechanisms": "habit"}', "wrong shape"),
        ('{"mechanisms": [], "unused": -9}', "wrong shape"),
        ('{"mechanisms": [], "modulators": [["planning"]]}', "wrong shape"),
        ('{"mechanisms": ["habbit"]}', "Did you mean 'habit'"),
        ('{"mechanisms": [], "modulators": [["lapse", "surprise"]]}', "is its mechanism listed"),
        ('{"mechanisms": [], "modulators": [["planning", "fatigue"]]}', "needs the mechanism"),
        ('{"mechanisms": [], "modulators": [["planning", "reward"]]}', "not known yet"),
    ],
)
def test_a_malformed_proposal_says_why(text, message):
    with pytest.raises(NcmError, match=message):
        parse_model(text)


def test_what_an_annotator_writes_is_never_executed(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    replies = [code, f"```python\n{code}\n```", json.dumps({"mechanisms": [code]}), f"{{{code}}}"]
    replies += [json.dumps({"modulators": [pair]}) for pair in ([code, "surprise"], ["planning", code])]
    for reply in replies:
        annotator = SimpleNamespace(attempts=1, ask=lambda *_, reply=reply: [reply])
        steps = search(agents := Agents(annotator, [], len, budget=1, seed=0), len)
        assert steps[-1].tried is None and len(agents.rejected) == 1
    assert not list(tmp_path.iterdir())
    for path in Path(discovery.__file__).parent.rglob("*.py"):
        found = re.findall(r"(?<![.\w])(?:eval|exec|compile)\(|subprocess|run_path|pickle", path.read_text("utf-8"))
        assert found == ["run_path"] * (path.name == "catalogue.py")  # the user's own file of a paradigm


def test_stays_skip_misses_and_their_successors():
    play = np.array([[0, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 1], [-1, -1, -1, 0], [1, 1, 0, 1], [0, 0, 0, 1]])
    np.testing.assert_equal(stay_probabilities(play[..., None])[0], [0.5, np.nan, np.nan, 0])


def test_a_missed_trial_does_not_inherit_the_last_one(tmp_path):
    person = {"choice1": [2, 1, -1], "state2": [2, 2, -1], "choice2": [2, 2, 2], "win": np.ones(3, np.uint8)}
    person |= {"rt1": [300, 300, -1], "rt2": [300, -1, -1]}
    savemat(tmp_path / "data.mat", {"groupdata": {"subdata": [person, person]}})
    assert read_kool(tmp_path / "data.mat")[..., 0].tolist() == [[1, 1, 1, 1], [0, 1, -1, 0], [-1, -1, -1, 0]]


def test_public_choices_match_their_reference_values(public_data):
    s = load_settings("laptop")
    expected = [([0.746, 0.701, 0.628, 0.684], 0.62251, 49778), ([0.716, 0.667, 0.611, 0.649], 0.65026, 38883)]
    for plays, (stays, nll, choices) in zip(studies(s).values(), expected, strict=True):
        *found, fixed = behaviour_rows(plays)
        assert [round(each["value"], 3) for each in found] == stays
        assert (round(fixed["value"], 5), fixed["n"]) == (nll, choices)
    (k, beta), losses = pooled_discounting(kinley_trials())
    assert [k, beta, losses.mean()] == pytest.approx([0.00237, 0.0149, 0.5421], rel=3e-3)
    pd.testing.assert_frame_equal(kinley_people(), summary("kinley_people"), check_dtype=False)


def test_the_lessons_groups_are_the_published_ones():
    pd.testing.assert_frame_equal(kool_groups(ROOT / "figures/laptop/tables"), summary("kool_groups"))


def test_search_finds_a_planted_mechanism():
    plays, options = simulated_plays(60, 80, 0), TwoStepOptions(fit_iterations=8)
    loss = functools.cache(lambda model: heldout_loss(model, plays, options).mean())
    z = dict.fromkeys(IDEAS, 0.0) | {"second_habit": np.log(5)}
    best = search(random_proposer(z, budget=12, seed=0), priced(loss, 0.0005))[-1].best
    assert "second_habit" in best and loss(best) < loss(frozenset()) - 0.01


def test_hints_favour_what_the_listed_parcels_are_about():
    parcels = pd.DataFrame({"name": "", "description": ["sums of numbers", "tiredness and engagement", "cities"]})
    cosines = likeness(IDEAS.values(), SimpleNamespace(parcels=parcels), load_embedder("hashing"))
    assert list(IDEAS)[log_appeal(cosines, [1]).argmax()] == "fatigue" and not log_appeal(cosines, []).any()


def test_agents_get_hints_and_feedback_and_are_retried(smoke, server):
    s = load_settings("smoke", f"{server.overrides} human_annotator=true agent_budget=2 search_budget=1")
    server.replies = ["Name: Sums\nDescription: It adds small numbers together."]
    smoke.store.build("choices", s)
    server.requests, server.replies = [], ["They form habits.", "import os", '{"mechanisms": ["habit"]}']
    tables = smoke.store.build("discovery", s).tables
    prompts = [body["messages"][0]["content"] for _, body in server.requests]
    assert "import os" in prompts[2] and "no valid JSON" in prompts[2] and '["habit"]' in prompts[3]
    assert len(MENU) < len(os.path.commonprefix(prompts)) and all(MENU in prompt for prompt in prompts)
    assert "At the reward" not in prompts[0] and any("At the reward" in prompt for prompt in prompts)
    assert (tables["discovery_steps"].metric == "rejected_reply").sum() == 1
    assert {f"agents, {g}" for g in discovery.GUIDANCE} <= set(tables["discovery"].method)
