"The headline claims, and how they are decided."

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from ncm_lib.core.drawing.panels import finding
from ncm_lib.core.errors import NcmError
from ncm_lib.core.settings import load_settings
from ncm_lib.core.statistics.leads import Rule, apply_rule
from ncm_lib.core.statistics.stats import Estimate, difference, mean_interval, result_table, row
from ncm_lib.core.statistics.verdicts import units_needed, verdict
from ncm_lib.core.store.stages import Stage, Store
from ncm_lib.human.discovery import hints_fault
from ncm_lib.human.support.figures import HUMAN_COMPARISONS
from ncm_lib.pathology.figures import pathology_comparisons
from ncm_lib.results.beyond_claims import STUDIES
from ncm_lib.results.claims import beside_ours, claims_stage, headline_claims, marked_claims, summary_table
from ncm_lib.results.headline import POWERED, headline_stage, joined_ledger, power, published_table
from ncm_lib.results.support.drawing import ATLAS_COMPARISONS
from ncm_lib.results.support.rules import RULES, Reported
from ncm_lib.run.chain import select
from ncm_lib.self_knowledge.metacognition.measures import with_scale_check

ALL_RULES = [rule for rules in RULES.values() for rule in rules]
RULE = Rule("It works", "a/b", "n > 0", "score", "ours", ("weak", "strong"), margin=0.05)


def scores(**values):
    table = pd.DataFrame({"method": list(values), "value": list(values.values())})
    table = table.eval("low = value - 0.02\nhigh = value + 0.02")
    return table.assign(model="small", dataset="real", metric="score", n=9)


@pytest.mark.parametrize(
    ("strong", "expected"),
    [(0.6, "supported"), (0.69, "no difference"), (0.725, "inconclusive"), (0.8, "contradicted")],
)
def test_a_claim_is_decided_against_its_strongest_control(strong, expected):
    table = scores(ours=0.7, weak=0.5, strong=strong, irrelevant=0.99)
    entry = apply_rule(RULE, table)
    assert (entry["verdict"], entry["control"], entry["control_value"]) == (expected, "strong", strong)
    assert entry["lead"] == pytest.approx(0.7 - strong) and entry["our_value"] == 0.7
    for lacking in (table.assign(dataset="simulated"), table.assign(value=np.nan)):
        assert (found := apply_rule(RULE, lacking))["verdict"] == "not testable" and found["reason"]


def test_chance_is_a_control_and_a_loss_is_better_when_lower():
    assert apply_rule(RULE._replace(chance=0.5), scores(ours=0.4, weak=0.2))["verdict"] == "contradicted"
    entry = apply_rule(RULE._replace(better=-1), scores(ours=0.4, weak=0.9, strong=0.6))
    assert (entry["control"], entry["verdict"]) == ("strong", "supported") and entry["lead"] == pytest.approx(0.2)


def test_a_paired_lead_is_preferred():
    paired = scores(ours=0.04).assign(metric="lead_over_strong", low=0.03, high=0.06)
    table = pd.concat([scores(ours=0.7, strong=0.66).assign(low=0.1, high=0.9), paired])
    assert apply_rule(RULE, table)["verdict"] == "inconclusive"
    assert apply_rule(RULE._replace(paired="metric == 'lead_over_{}'"), table)["verdict"] == "supported"


@pytest.mark.parametrize(
    ("study_says", "expected"),
    [
        ({"p_holm": 0.01}, "supported"),
        ({"p_holm": 0.06}, "inconclusive"),
        ({"reason": "a failed check"}, "not testable"),
    ],
)
def test_the_ledger_supports_nothing_that_its_study_does_not(study_says, expected):
    lead = scores(ours=0.2).assign(metric="lead", **study_says)
    table = pd.concat([scores(ours=0.7, strong=0.5), lead])
    rules = [RULE._replace(paired="metric == 'lead'"), RULE._replace(chance=0.6, over_chance="metric == 'lead'")]
    marked = lead.assign(claim="It works", control="strong", control_value=0.5, margin=0.05)
    for entry in [*(apply_rule(rule, table) for rule in rules), *marked_claims(marked)]:
        assert entry["verdict"] == expected and bool(entry["reason"]) == (expected != "supported")


@pytest.mark.parametrize("run", ["laptop", "reference"])
def test_the_published_ledger_follows_from_the_published_tables(run):
    folder = ROOT / "figures" / run / "tables"
    results = {}
    for name, table in {tuple(rule.table.split("/")) for rule in ALL_RULES}:
        results.setdefault(name, {})[table] = pd.read_csv(folder / f"{table}.csv")
    ledger, stored = pd.DataFrame(headline_claims(results)), pd.read_csv(folder / "claims.csv")
    assert ledger.verdict.tolist() == stored.verdict.tolist()
    np.testing.assert_allclose(ledger.lead, stored.lead, atol=1e-5)
    np.testing.assert_allclose(summary_table(stored).value, pd.read_csv(folder / "summary.csv").value, rtol=1e-4)


@pytest.mark.parametrize("run", ["laptop", "reference"])
def test_a_claim_has_one_verdict_in_the_ledger_its_table_and_its_figure(run):
    folder = ROOT / "figures" / run / "tables"
    verdicts, compared = pd.read_csv(folder / "claims.csv").set_index("claim").verdict, 0
    for rule in ALL_RULES:
        table = pd.read_csv(folder / f"{rule.table.split('/')[1]}.csv")
        if "row" in (entry := apply_rule(rule, table)) and "verdict" in table:
            written = table.verdict[entry["row"]]
            compared += written == verdicts[rule.claim]
            assert pd.isna(written) or written == verdicts[rule.claim], rule.claim
    pages = {name: pd.read_csv(folder / f"{name}.csv") for name in (f"figure_{number}" for number in range(2, 7))}
    panels = HUMAN_COMPARISONS | {"figure_2": ATLAS_COMPARISONS}
    for name, table in pages.items():
        for panel in (each for each in panels.get(name) or pathology_comparisons(table) if each.has_verdict):
            assert finding(table, panel)[0] == f"{panel.rule.claim}: {verdicts[panel.rule.claim]}"
            assert panel.rule.figure == name
    assert compared >= 20


@given(st.floats(-1, 1), st.floats(0, 2), st.sampled_from(["r", "agreement", "precision", "auroc_lead"]))
def test_a_bounded_scores_interval_stays_in_its_range_and_keeps_all_that_is_in_it(value, half, metric):
    least = 0 if metric == "precision" else -1
    found = row("any", metric, Estimate(value := max(value, least), value - half, value + half))
    assert (found["low"], found["high"]) == (max(least, value - half), min(1, value + half))
    assert row("any", "damage", Estimate(value, value - half, value + half))["high"] == value + half


def test_the_sample_needed_has_the_power_that_it_promises():
    rng, margin = np.random.default_rng(0), 0.1
    needed = int(units_needed(mean_interval(rng.normal(0, 0.5, 5000)), margin))  # the pilot's own lead plays no part
    p = ttest_1samp(rng.normal(margin, 0.5, (4000, needed)), 0, axis=1).pvalue
    assert (p < 0.05).mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("units", [30, 200])
def test_a_designs_power_is_the_share_of_simulated_studies_that_find_the_lead(units):
    rng, margin = np.random.default_rng(0), 0.1
    lead = mean_interval(rng.normal(0, 0.5, 5000))
    pilot = pd.DataFrame({"lead_low": [lead.low], "lead_high": lead.high, "n": lead.n, "margin": margin})
    found = ttest_1samp(rng.normal(margin, 0.5, (4000, units)), 0, axis=1, alternative="greater").pvalue < 0.025
    assert power(pilot, units)[0] == pytest.approx(found.mean(), abs=0.03)


def test_a_finished_powered_study_speaks_for_its_claims_whatever_it_found():
    laptop = pd.read_csv(published_table("laptop", "claims"))
    undecided = pd.read_csv(published_table("reference", "routing"))
    ledger, is_routing = joined_ledger(laptop, {"powered": {"routing": undecided}}), laptop.table == "routing"
    found = ledger.loc[is_routing, ["profile", "verdict", "laptop_verdict", "n"]].to_numpy().tolist()
    assert found == [["powered", "inconclusive", "supported", 160]]
    pd.testing.assert_frame_equal(ledger.loc[~is_routing, laptop.columns], laptop[~is_routing], check_dtype=False)


def test_the_last_run_that_measured_a_claim_speaks_for_it():
    laptop = pd.read_csv(published_table("laptop", "claims"))
    both = pd.read_csv(published_table("reference", "steering")).query("pathology in ['sycophancy', 'hallucination']")
    only_one = both.assign(value=both.value.where(both.pathology == "sycophancy"))
    ledger = joined_ledger(laptop, {"powered": {"steering": both}, "ladder": {}, "olmo-1b": {"steering": only_one}})
    assert ledger.query("profile != 'laptop'").set_index("claim").profile.to_dict() == {
        "The paper's steering rule reduces hallucination": "powered",
        "The paper's steering rule reduces sycophancy": "olmo-1b",
    }


def test_the_published_headline_ledger_follows_from_the_published_runs(tmp_path):
    tables = Store({"headline": headline_stage}, tmp_path).build("headline", load_settings("smoke")).tables
    for name, columns in {"headline": ["claim", "verdict", "model", "lead"], "power": ["claim", "power"]}.items():
        stored = pd.read_csv(published_table(POWERED, name))
        pd.testing.assert_frame_equal(tables[name][columns], stored[columns], check_dtype=False, atol=1e-5)


def test_only_data_that_cannot_grow_make_an_undecided_claim_untestable():
    close, clear = scores(ours=0.7, strong=0.7).assign(low=0.6, high=0.8), scores(ours=0.7, strong=0.1)
    whole = RULE._replace(is_whole=True, unit="scans")
    assert apply_rule(RULE, close)["verdict"] == "inconclusive" and apply_rule(whole, clear)["verdict"] == "supported"
    entry = apply_rule(whole, close)
    assert entry["verdict"] == "not testable" and f"about {entry['needed']:.0f} scans" in entry["reason"]


@pytest.mark.parametrize(("low", "loss", "testable"), [(0.55, 0.65, True), (0.45, 0.7, False)])
def test_a_failed_positive_control_gives_a_reason(low, loss, testable):
    rows = [row("reversed 0-9", "auroc", Estimate(0.6, low, 0.7)), row("stated 0-100", "overconfidence", 0.2)]
    choices = pd.DataFrame([row("language_model", "heldout_nll", Estimate(0.6, 0.5, loss))])
    assert ("reason" not in with_scale_check(rows)[1]) == (not hints_fault(choices)) == testable


def test_a_stage_that_a_run_cannot_make_leaves_its_claims_untested(tmp_path):
    def detection(settings, store, out):
        out.write("tables/detection.parquet", pd.read_csv(ROOT / "figures" / "laptop" / "tables" / "detection.csv"))

    stages = {"detection": Stage("detection", detection), "claims": replace(claims_stage, inputs=["detection"])}
    tables = Store(stages, tmp_path).build("claims", load_settings("quick", "dtype=float32")).tables
    ledger, is_made = tables["claims"], tables["claims"].table == "detection"
    assert len(ledger) == len(ALL_RULES) and ((ledger.verdict != "not testable") == is_made).all()
    assert ledger.reason[~is_made].str.contains("cannot make").all() and len(tables["summary"]) == is_made.sum()
    assert all((ROOT / name).exists() for name in ledger.notebook) and "summary" in claims_stage.draw(tables)


def test_a_rule_that_matches_two_rows_is_refused():
    table = pd.concat([scores(ours=0.7, weak=0.5), scores(ours=0.1, weak=0.5).assign(dataset="other")])
    with pytest.raises(NcmError, match="matches 2 rows"):
        apply_rule(RULE, table)
    assert apply_rule(RULE._replace(first="dataset"), table)["our_value"] == 0.7


@given(st.floats(-1, 1), st.floats(0.001, 1), st.floats(0, 1))
def test_reversing_a_lead_reverses_its_verdict(value, half, margin):
    forward, backward = (verdict(Estimate(v, v - half, v + half), margin) for v in (value, -value))
    assert {"supported": "contradicted", "contradicted": "supported"}.get(forward, forward) == backward
    assert (forward == "no difference") == (abs(value) + half < margin)


def test_the_difference_of_independent_estimates_covers_the_truth():
    means = np.random.default_rng(0).normal(size=(2000, 2)) * [1, 2]
    found = [difference(Estimate(a, a - 1.96, a + 1.96), Estimate(b, b - 3.92, b + 3.92)) for a, b in means]
    assert np.mean([each.low < 0 < each.high for each in found]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("model", "value", "expected"),
    [("gemma", 0.7, "not testable"), ("small", 0.7, "no difference"), ("small", 0.9, "contradicted")],
)
def test_a_number_of_the_papers_is_tested_only_on_its_model(model, value, expected):
    assert beside_ours(Reported("AUROC", value, model, "a", "n > 0"), scores(ours=0.7))["verdict"] == expected


def test_every_rule_survives_an_empty_table():
    empty = result_table([], load_settings("smoke"))
    assert {apply_rule(rule, empty)["verdict"] for rule in ALL_RULES} == {"not testable"}


def test_the_ledger_holds_just_the_headline_claims_with_their_controls(published):
    ledger = pd.read_csv(published.figures / "tables" / "claims.csv")
    assert list(ledger)[:9] == "claim source_value our_value low high control verdict model notebook".split()
    assert ledger.claim.tolist() == [rule.claim for rule in ALL_RULES] and ledger.claim.is_unique
    assert all((ROOT / name).exists() for name in ledger.notebook)
    measured = ledger.dropna(subset="our_value")
    assert len(measured) >= 26 and measured[["control", "control_value", "lead", "margin"]].notna().all(axis=None)
    plain = measured[measured.part != "introspection"]  # there, a control runs on only some of the trials
    signs = [rule.better for rule, kept in zip(ALL_RULES, ledger.index.isin(plain.index), strict=True) if kept]
    np.testing.assert_allclose(plain.lead, signs * (plain.our_value - plain.control_value), atol=1e-4, rtol=1e-5)


def test_the_studies_beyond_the_paper_make_at_most_three_claims_each(smoke):
    assert {"any_paradigm", "beyond_claims"} <= set(select(["beyond"], smoke)) - set(select([], smoke))
    ledger = smoke.store.build("beyond_claims", smoke.settings).tables["claims_beyond"]
    counts = ledger.table.value_counts()
    assert set(counts.index) == set(STUDIES) and counts.max() <= 3
    assert ledger.table[ledger.notebook.str.startswith("nbs/8_uses")].is_unique  # one claim for each of the uses
    tools = ["diff", "causal", "training", "bases", "pictures", "any_paradigm"]
    assert counts[tools].sum() + sum(map(len, RULES.values())) <= 53
    assert ledger.claim.is_unique and (ledger.margin > 0).all() and (ledger.verdict == "not testable").all()
