"The ledger, the report, the explorer in a real browser, and files saved by earlier versions."

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, ncm

from ncm_lib import Atlas, Detector, Sidecar
from ncm_lib.core.settings import load_settings
from ncm_lib.core.settings.errors import NcmError
from ncm_lib.core.statistics.stats import result_table
from ncm_lib.core.store import Store
from ncm_lib.results.claims import apply_rule
from ncm_lib.results.support.rules import RULES, Rule
from ncm_lib.run.cli import main
from ncm_lib.run.stages import STAGES

SAVED, LAPTOP = ROOT / "tests" / "fixtures" / "format-1", ROOT / "figures" / "laptop" / "tables"
MARKUP = '</script><img src=x onerror="console.error(1)"><b>needle</b> & <!-- __DATA__'


def test_format_1_still_opens():
    atlas, expected = Atlas.load(SAVED / "atlas"), json.loads((SAVED / "expected.json").read_text())
    np.testing.assert_allclose(
        atlas.activations(*expected["pair"]).sum(0), expected["activations"], rtol=1e-3, atol=1e-4
    )
    risk = Detector.load(SAVED / "detector.safetensors").score(atlas, *expected["pair"])
    assert risk.probability == pytest.approx(expected["risk"], abs=1e-3) and atlas.names == expected["names"]
    screened = Sidecar.load(SAVED / "sidecar.safetensors").generate("Write.", max_tokens=8)
    assert screened.risk == pytest.approx(expected["code_risk"], abs=1e-3)


def test_format_1_survives_being_saved_again(tmp_path):
    (old := Atlas.load(SAVED / "atlas")).save(tmp_path)
    new = Atlas.load(tmp_path)
    pd.testing.assert_frame_equal(new.parcels, old.parcels)
    assert new.checks.empty and "<table" in new._repr_html_()
    risks = [Detector.load(SAVED / "detector.safetensors").score(each, "a", "b c").probability for each in (old, new)]
    assert risks[0] == risks[1]
    with pytest.raises(NcmError, match="format 1"):
        new.plot_map()


def test_format_2_still_opens():
    folder = SAVED.with_name("format-2")
    atlas, expected = Atlas.load(folder / "atlas"), json.loads((folder / "expected.json").read_text())
    found = atlas.activations(*expected["pair"]).sum(0)
    np.testing.assert_allclose(found, expected["activations"], rtol=1e-3, atol=1e-4)
    assert atlas.names == expected["names"] and atlas.checks.verdict.tolist() == expected["verdicts"]
    assert len(atlas.plot_map().texts) == len(atlas.names)


@pytest.mark.parametrize(
    ("test", "options", "verdict"),
    [
        (0.5, {}, "supported"),
        (0.65, {}, "inconclusive"),
        (0.9, {}, "contradicted"),
        ("deficit", {}, "contradicted"),
        ("lead", {"against": "method == 'control'"}, "inconclusive"),
        ("number", {"source_value": 0.7, "against": "gemma"}, "not testable"),
        ("number", {"source_value": 0.7, "against": "small"}, "supported"),
    ],
)
def test_a_rule_decides_by_the_interval(test, options, verdict):
    table = pd.DataFrame({"method": ["ours", "control"], "value": [0.7, 0.55], "low": [0.6, 0.45], "high": [0.8, 0.65]})
    table, rule = (
        table.assign(model="small", dataset="real", metric="m", n=9),
        Rule("c", "a/b", "method == 'ours'", test, "", **options),
    )
    assert apply_rule(rule, table)["verdict"] == verdict
    for lacking in (table.assign(dataset="simulated"), table.assign(value=np.nan)):
        assert (found := apply_rule(rule, lacking))["verdict"] == "not testable" and found["reason"]


def test_every_rule_survives_an_empty_table():
    empty = result_table([], load_settings("smoke"))
    assert {apply_rule(rule, empty)["verdict"] for rules in RULES.values() for rule in rules} == {"not testable"}


def test_the_ledger_keeps_every_claim(smoke):
    ledger = pd.read_csv(smoke.figures / "tables" / "claims.csv")
    assert list(ledger)[:9] == "claim source_value our_value low high control verdict model notebook".split()
    assert {rule.claim for rules in RULES.values() for rule in rules} < set(ledger.claim) and ledger.part.nunique() == 6
    assert all((ROOT / name).exists() for name in ledger.notebook)


def test_no_table_of_the_laptop_atlas_is_outdated():
    "The tables after the atlas come from the battery's atlas, as docs/results.md says."
    published, laptop = json.loads((LAPTOP / "provenance.json").read_text()), load_settings("laptop", "dtype=float32")
    for name in Store(STAGES).needed(["atlas", "stability", "speed", "scaling"]):
        made = published[name]
        assert made["version"] == STAGES[name].version, name
        assert made["settings"] == laptop.model_dump(mode="json", include=set(STAGES[name].keys)), name
        assert made["inputs"] == {each: published[each]["fingerprint"] for each in STAGES[name].inputs}, name


def test_the_report_has_every_figure_and_its_links_lead_somewhere(chain, smoke):
    assert chain[0].stdout.splitlines()[-1] == f"Report: {smoke.runs / 'report.html'}"
    page = (smoke.runs / "report.html").read_text(encoding="utf-8")
    assert page.count("<img ") == len(list(smoke.figures.glob("*.png"))) and "<script" not in page
    links = {unquote(each) for each in re.findall(r'<a href="([^"#]+)"', page)}
    assert all((smoke.runs / each).exists() for each in links)
    assert sum(each.endswith(".ipynb") for each in links) == len(smoke.provenance())


def test_a_figure_is_redrawn_without_a_model(smoke, monkeypatch):
    before = (path := smoke.figures / "figure_2.png").read_bytes()
    path.unlink()
    monkeypatch.setattr("ncm_lib.core.models._tiny", None)
    assert (
        main(["draw", "figures", "--profile", "smoke", "--out", str(smoke.root)]) == 0 and path.read_bytes() == before
    )


def test_the_notebooks_are_copied_out_once(tmp_path):
    assert main(["copy", str(tmp_path)]) == 0 and (tmp_path / "nbs" / "index.ipynb").exists()
    (tmp_path / "settings.ini").write_text("mine")
    assert main(["copy", str(tmp_path)]) == 2 and (tmp_path / "settings.ini").read_text() == "mine"


def test_a_copy_from_before_the_corpus_keeps_its_settings(tmp_path, monkeypatch):
    (tmp_path / "nbs" / "1_atlas").mkdir(parents=True)
    (tmp_path / "settings.ini").write_text("[DEFAULT]\nselectivity_quantile = 0.8\n[mine]\nextends = smoke\nk = 5\n")
    monkeypatch.chdir(tmp_path)
    s = load_settings("mine")
    assert (s.k, s.filters, s.corpus, s.selectivity_quantile) == (5, "paper", "none", 0.8)
    done = ncm("run", "capabilities", "--profile", "mine")
    assert done.returncode == 0 and "from an earlier release" in done.stderr
    assert (tmp_path / "figures" / "mine" / "tables" / "capabilities.csv").exists()


def test_every_stage_teaches_and_every_link_leads_somewhere():
    for path in (ROOT / "nbs").rglob("[!.]*.ipynb"):
        cells = nbformat.read(path, 4).cells
        assert re.fullmatch(r"# .+\n\n> .+", cells[0].source), path  # the site drops anything more from this cell
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        assert all((path.parent / link).exists() for link in re.findall(r"\]\(([^):#]+\.\w+)\)", prose)), path
        if any(path == ROOT / "nbs" / f"{stage.notebook}.ipynb" for stage in STAGES.values()):
            assert all(part in prose for part in ("**You will learn**", "**Covers**", "**Cost:**", "<details>")), path


def grown(k):
    "The saved atlas with k parcels, markup in its text, and Gemma Scope's ids."
    atlas, rng = Atlas.load(SAVED / "atlas"), np.random.default_rng(0)
    parcels, capabilities = (
        atlas.parcels.sample(k, replace=True, random_state=0, ignore_index=True),
        atlas.capabilities.index,
    )
    latents = pd.DataFrame({"parcel": np.arange(9 * k) % k, "latent": 7, "peak": 1.0})
    latents["layer"] = (rng.integers(26, size=k)[latents.parcel] + rng.integers(-3, 4, 9 * k)).clip(0, 25)
    examples = pd.DataFrame({"parcel": range(k), "sentence": [MARKUP if p == 3 else "Plain." for p in range(k)]})
    return replace(
        atlas,
        info=atlas.info | {"settings": load_settings("gemma-2b").model_dump()},
        parcels=parcels.assign(mean_layer=latents.groupby("parcel").layer.mean(), score=np.nan),
        latents=latents,
        examples=examples,
        connectome=pd.DataFrame(rng.normal(size=(k, k))),
        capability_map=(scores := pd.DataFrame(rng.normal(size=(len(capabilities), k)), capabilities)),
        capability_weights=scores.T,
    )


VISITOR = """<script>
const seen = {circles: document.querySelectorAll("circle").length}, box = document.getElementById("search");
const detail = document.getElementById("detail");
box.value = "NEEDLE";
box.dispatchEvent(new Event("input"));
seen.found = document.querySelectorAll("#found button").length;
document.querySelector("#found button").click();
Object.assign(seen, {text: detail.textContent, link: detail.querySelector("a")?.href});
seen.elements = document.querySelectorAll("img, b").length;
document.querySelectorAll("circle")[1].dispatchEvent(new Event("click"));
seen.heading = detail.querySelector("h2").textContent;
document.title = JSON.stringify(seen);
</script>"""


def with_markup():
    "The saved atlas of format 2, with markup in a passage."
    atlas = Atlas.load(SAVED.with_name("format-2") / "atlas")
    added = {"parcel": [3], "kind": "strongest", "pieces": [[MARKUP[:20], MARKUP[20:]]], "activations": [[0.0, 1.0]]}
    return replace(atlas, passages=pd.concat([atlas.passages, pd.DataFrame(added)]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
@pytest.mark.parametrize("size", [6, 270, "format 2"])
def test_the_explorer_in_a_browser(size, tmp_path):
    atlas = with_markup() if size == "format 2" else grown(size)
    k, path = len(atlas.parcels), tmp_path / "page.html"
    path.write_text(atlas.explore(tokens=False).page + VISITOR, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync enable-logging=stderr dump-dom" + " no-sandbox" * (os.getuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    done = subprocess.run(
        [*command, f"--user-data-dir={tmp_path / 'profile'}", path], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert "CONSOLE" not in done.stderr and (seen["circles"], seen["found"], seen["elements"]) == (k, 1, 0)
    assert MARKUP in seen["text"] and seen["heading"].startswith("1 ")
    if size == "format 2":
        assert "Middling passages" in seen["text"] and "unpushed: " in seen["text"]
    else:
        assert re.fullmatch(r"https://www.neuronpedia.org/gemma-2-2b/\d+-gemmascope-res-16k/7", seen["link"])


def test_a_coloured_text_stays_text():
    shown = Atlas.load(SAVED / "atlas").show("Why?", "Because <b>so</b>.")
    assert "".join(shown.tokens) == "Because <b>so</b>." and "<b>" not in shown._repr_html_()
