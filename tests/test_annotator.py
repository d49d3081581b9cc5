"The annotator, against a server of our own on loopback."

import pandas as pd
import pytest

from ncm_lib.atlas import granularity
from ncm_lib.atlas.descriptions import describe, parse_description
from ncm_lib.atlas.keywords import Evidence
from ncm_lib.core.annotator import annotator_for
from ncm_lib.core.settings import NcmError, load_settings
from ncm_lib.core.store import Store

EVIDENCE = [Evidence(["iron", "metal"], pd.DataFrame({"sentence": ["Iron is a metal."]}), [])]
GOOD = "Name: Metals\nDescription: Short facts about common metals."


def test_replies_are_validated_retried_and_cached(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server.replies = ["I cannot say.", GOOD]
    for _ in range(2):
        table = describe(EVIDENCE, load_settings("smoke", server.overrides), Store({}, tmp_path))
        assert (table.name[0], table.source[0]) == ("Metals", "model-labelled by judge")
    assert len(server.requests) == 2 and "secret" not in str(server.requests[0][0])


def test_a_failure_is_never_a_description(server, tmp_path):
    settings, store = load_settings("smoke", server.overrides), Store({}, tmp_path)
    server.replies = ["Error: overloaded"]
    assert describe(EVIDENCE, settings, store).source[0] == "keywords (annotator failed)"
    server.replies = [None]
    with pytest.raises(NcmError, match="Check that the server runs"):
        describe(EVIDENCE, settings, store)


def test_an_annotator_can_rate_the_sweep(server, smoke):
    server.replies = ["**Rating:** 7"]
    settings = load_settings("smoke", server.overrides + " rater=annotator")
    table = granularity.run(settings, smoke.store).tables["granularity"]
    assert table.value[table.metric.isin(["quality", "redundancy"])].tolist() == pytest.approx([0.7] * 6)


def test_a_local_reply_does_not_depend_on_its_batch(tmp_path):
    settings = load_settings("smoke", "annotator=tiny annotator_tokens=8")
    alone = annotator_for(settings, Store({}, tmp_path / "a")).ask(["Hi."], str)
    together = annotator_for(settings, Store({}, tmp_path / "b")).ask(["A much longer prompt.", "Hi."], str)
    assert alone[0] and together[1:] == alone


@pytest.mark.parametrize(
    "reply", ["", "Name: Metals", "Name: Metals\nDescription: Iron.", "Description: " + GOOD[6:12]]
)
def test_half_replies_are_rejected(reply):
    with pytest.raises(ValueError):
        parse_description(reply)


def test_an_endpoint_is_asked_for_the_opening_words(server, tmp_path):
    server.replies = ["Name: Metals"]
    annotator = annotator_for(load_settings("smoke", server.overrides), Store({}, tmp_path))
    assert annotator.ask(["Name it."], str, "Name:") == annotator.ask(["Name it."], str) == ["Name: Metals"]
    first, second = (body["messages"][0]["content"] for _, body in server.requests)
    assert first.endswith('must begin with "Name:".') and second == "Name it."
