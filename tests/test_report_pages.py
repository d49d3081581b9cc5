"The report and the notebooks' pages, as a newcomer meets them: in a browser, from files, with no network."

import json
import re
import shutil
from html import unescape
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from PIL import Image
from playwright.sync_api import expect

from ncm_lib.core.store.stages import declared_stages
from ncm_lib.results.support.drawing import VERDICT_STYLES, summary_figure
from ncm_lib.results.support.rules import PAPER
from ncm_lib.run.job import open_job, saved_tables
from ncm_lib.run.report import notebook_words, write_report
from ncm_lib.run.support import findings

pytestmark = pytest.mark.xdist_group("report")
LAPTOP = ROOT / "figures" / "laptop"
LEDGER, BEYOND = (pd.read_csv(LAPTOP / "tables" / f"{name}.csv") for name in ("claims", "claims_beyond"))
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    "The report of the published tables. Its parcels lesson was executed, and its worked examples were skipped."
    job = open_job("laptop", "dtype=float32", tmp_path_factory.mktemp("a run's folder"))
    shutil.copytree(LAPTOP, job.figures)
    for picture in job.figures.glob("*.png"):  # 15 MB of pictures would make every visit slow
        Image.new("RGB", (1100, 300)).save(picture)
    lesson = json.loads((ROOT / "nbs" / "1_atlas" / "13_parcels.ipynb").read_bytes())
    for cell in (each for each in lesson["cells"] if each["cell_type"] == "code"):
        if "job.run(" in "".join(cell["source"]):
            cell["outputs"] = [{"output_type": "stream", "name": "stdout", "text": ["<b>Made by this run</b>"]}]
        else:
            cell.update(outputs=[], metadata={"tags": ["skip-execution"]})
    job.runs.mkdir(parents=True)
    (job.runs / "13_parcels.ipynb").write_text(json.dumps(lesson))
    return write_report(job, list(job.provenance()))


@pytest.fixture
def visit(browser, report):
    "Opens the report. Nothing may be asked of the network, and nothing may fail."
    contexts, faults = [], []

    def opened(**device):
        contexts.append(browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        page.on("console", faults.append)
        page.on("request", lambda request: re.match("file:|data:", request.url) or faults.append(request.url))
        page.goto(report.as_uri())
        return page

    yield opened
    for each in contexts:
        each.close()
    assert not faults


def test_every_link_of_every_page_leads_somewhere(report):
    for path in [report, *report.parent.glob("pages/**/*.html")]:
        text = re.sub(r'<span class="d-none">.*?</span>', "", path.read_text("utf-8"))  # shown only in JupyterLab
        for link in set(re.findall(r'<(?:a|img) [^>]*?(?:href|src)="(?!data:|https?:)([^"]*)"', text)):
            leads = f'id="{link[1:]}"' in text if link[:1] == "#" else (path.parent / unquote(unescape(link))).is_file()
            assert leads, (path, link)
        assert path == report or "Back to the report" in text


def test_every_formula_becomes_mathml(report):
    formulas = 0
    for path in report.parent.glob("pages/**/*.html"):
        text = re.sub(r"<(pre|code)\b.*?</\1>", "", path.read_text("utf-8"), flags=re.DOTALL)
        for formula in re.findall(r"<math.*?</math>", text, re.DOTALL):
            assert not re.search(r"\\[a-zA-Z]", formula), (path, formula)  # a command that was not understood
            formulas += 1
        assert "$$" not in text and not re.search(r"\$\\[a-z]", text), path
    assert formulas > 500


def test_each_card_gives_its_row_of_the_ledger(visit):
    cards = visit().locator("article").evaluate_all("all => all.map(each => each.textContent)")
    assert len(cards) == len(LEDGER) + len(BEYOND)
    for claim in pd.concat([LEDGER, BEYOND]).itertuples():
        heading = rf"{claim.verdict}( in simulation)? {re.escape(claim.claim.rstrip('.'))}(?![ ,a-z])"
        (card,) = [each.replace("−", "-") for each in cards if re.match(heading, each)]
        if pd.notna(claim.lead):
            numbers = re.search(r"(\S+) for the strongest control, (.+?)\. The lead is (\S+?),? ", card)
            assert numbers[2] == claim.control
            shown = [float(numbers[i].replace(",", "")) for i in (1, 3)]
            assert shown == pytest.approx([claim.control_value, claim.lead], rel=0.006)


def test_the_counts_in_the_text_are_those_of_the_summary_figure(report):
    text = unescape(re.sub("<[^>]+>", "", report.read_text("utf-8")))
    titles = summary_figure(LEDGER).texts[0].get_text().splitlines()
    for title, claims in zip(titles, [LEDGER[LEDGER.part.isin(PAPER)], LEDGER[~LEDGER.part.isin(PAPER)]], strict=True):
        counts = title.partition(": ")[2]
        assert f"claims ({len(claims)}): {counts}." in text
        assert set(counts.split(", ")) == {f"{n} {verdict}" for verdict, n in claims.verdict.value_counts().items()}


def test_terms_are_defined_where_they_are_first_used(report):
    text = report.read_text("utf-8").partition("Every figure and table")[0]
    assert text.index("arxiv.org/abs/2607.00397") < text.index("<b>latents") < text.index("<b>parcels") < 6000
    for term in ("Signature", "AUROC", "Connectome"):
        assert f"<dfn>{term}</dfn>" in next(
            each for each in text.split("<article ")[1:] if term.lower() in each.lower()
        )


@pytest.mark.parametrize(("needed", "asks_for_more"), [(4542, True), (1996, False)])
def test_a_card_never_asks_for_a_smaller_sample_than_it_has(needed, asks_for_more):
    row = LEDGER.head(1).assign(verdict="inconclusive", n=2200, needed=needed)
    text = "".join(findings.cards(findings.readable(row), lambda _: None))
    assert (f"would take about {needed:,}" in text) == asks_for_more
    assert ("was large enough" in text) != asks_for_more


def test_a_simulated_success_is_grey_and_an_earlier_ledger_still_reads():
    row = LEDGER.head(1).assign(dataset="simulated people", verdict="supported", claim="<script>x</script>")
    for ledger in (row, row.drop(columns=["our_value", "figure", "simulated", "unit", "needed"])):
        claims = findings.readable(ledger)
        text = "".join([*findings.cards(claims, lambda _: None), findings.counted(claims)])
        assert "supported in simulation" in text and VERDICT_STYLES["supported"][0] not in text
        assert "<script" not in text
    assert VERDICT_STYLES["supported"][0] not in {line.get_color() for line in summary_figure(row).axes[0].lines}


@pytest.mark.parametrize("stage", ["pathology_figures", "matching", "pushes"])
def test_a_claims_figure_shows_its_score_and_its_controls(stage):
    entry = json.loads((LAPTOP / "tables" / "provenance.json").read_bytes())[stage]
    figures = declared_stages()[stage].draw(saved_tables(entry, LAPTOP))
    claims = LEDGER[LEDGER.figure.isin(list(figures)) & LEDGER.lead.notna() & (LEDGER.model == LEDGER.model[0])]
    assert len(claims)
    for claim in claims.itertuples():
        axes = figures[claim.figure].axes
        marks = [each.get_xydata() for ax in axes for each in ax.lines]
        drawn = np.concatenate(marks + [each.get_offsets() for ax in axes for each in ax.collections])
        assert all(np.isclose(drawn, each, rtol=1e-4).any() for each in (claim.our_value, claim.control_value)), claim


def test_no_caption_speaks_of_what_only_some_runs_draw():
    for name in (name for name, declared in declared_stages().items() if declared.draw):
        caption = notebook_words(declared_stages()[name])[2]
        assert not re.search(r"`|\b(laptop|quick|On simulated|Next:)|--set|(supported|contradicted)", caption), name
        assert "untrained" not in caption or name != "controls"


def test_by_mouse_a_claim_leads_to_its_figure_and_that_to_its_notebook(visit):
    page = visit()
    page.get_by_role("link", name="Parcels come back from other text").click()
    page.locator("article:target").get_by_text("full figure").click()
    figure = page.locator(":target")
    expect(figure.locator("img")).to_be_in_viewport()
    expect(figure.get_by_role("link", name="figure_2.csv")).to_be_visible()
    figure.get_by_role("link", name="notebook").click()
    expect(page.locator("h1")).to_have_text("Figures 1 and 2")
    page.get_by_text("Back to the report").first.click()
    expect(page.locator("h1")).to_contain_text("NeuroCogMap on SmolLM2-360M")


def test_by_keyboard_alone(visit):
    page = visit()

    def follow(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if text in page.evaluate("document.activeElement.textContent"):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached '{text}'")

    follow("Are parcels real?")
    expect(page.get_by_role("heading", name="Are parcels real?")).to_be_in_viewport()
    follow("notebook")
    expect(page.locator("h1")).to_contain_text("the same parcels again")
    follow("Back to the report")
    expect(page.get_by_role("heading", name="What we found")).to_be_visible()


def test_on_a_phone_only_code_and_tables_scroll_sideways(visit):
    page, fits = visit(**PHONE), "document.documentElement.scrollWidth <= 360"
    section = page.locator("details", has=page.get_by_text("Step 3: parcels."))
    section.locator("summary").first.tap()
    section.get_by_text("latent_space.csv").tap()
    expect(section.locator("table")).to_be_visible()
    assert page.evaluate(fits)
    section.get_by_role("link", name="notebook").tap()
    expect(page.get_by_text("<b>Made by this run</b>")).to_be_visible()
    assert page.evaluate(fits) and page.locator("img").count() >= 3  # the skipped examples' pictures
    over, under = (each.bounding_box() for each in page.locator("mfrac").first.locator("> *").all())
    assert over["y"] + over["height"] <= under["y"]
    code = page.locator("pre", has_text="class ParcelOptions")
    assert code.evaluate("box => { box.scrollLeft = 200; return box.scrollLeft }") == 200
    page.get_by_role("link", name="the next lesson").tap()
    expect(page.locator("h1")).to_contain_text("how many parcels")
    assert page.evaluate(fits)
