"The annotator, against a server of our own on loopback."

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ncm_lib.atlas import granularity
from ncm_lib.atlas.descriptions import annotators_for
from ncm_lib.atlas.support.evidence import description_prompt, parse_description, proposals
from ncm_lib.core.errors import NcmError
from ncm_lib.core.settings import load_settings
from ncm_lib.core.store.stages import Store
from ncm_lib.core.text.annotator import annotator_for
from ncm_lib.pathology.elicitation import _letter
from ncm_lib.run.cli import main

PROMPTS = [description_prompt(["iron", "metal"], ["[[Iron]] is a metal."], 20)]
GOOD = "Name: Metals\nDescription: Short facts about common metals."


def proposed(settings, store):
    return proposals(PROMPTS, annotators_for(settings, store))


def test_replies_are_validated_retried_and_cached(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server.replies = ["I cannot say.", GOOD]
    for _ in range(2):
        table = proposed(load_settings("smoke", server.overrides), Store({}, tmp_path))
        assert (table.name[0], table.source[0]) == ("Metals", "model-labelled by judge")
    assert len(server.requests) == 2 and "secret" not in str(server.requests[0][0])


def test_a_failure_is_never_a_description(server, tmp_path):
    settings, store = load_settings("smoke", server.overrides), Store({}, tmp_path)
    server.replies = ["Error: overloaded"]
    assert proposed(settings, store).empty
    server.replies = [None]
    with pytest.raises(NcmError, match="Check that the server runs"):
        proposed(settings, store)


def test_each_annotator_proposes_a_name(server, tmp_path):
    server.replies = [GOOD, GOOD.replace("Metals", "Iron")]
    table = proposed(load_settings("smoke", server.overrides + " more_annotators=other"), Store({}, tmp_path))
    assert dict(zip(table["name"], table.source.str.split().str[-1], strict=True)) == {
        "Metals": "judge",
        "Iron": "other",
    }
    assert [body["model"] for _, body in server.requests] == ["judge", "other"]


def test_the_stage_shows_an_annotator_the_token_evidence(server, smoke):
    server.replies = [GOOD]
    settings = load_settings("smoke", server.overrides)
    described = smoke.store.build("descriptions", settings).read("descriptions.parquet")
    asked = [body["messages"][0]["content"] for _, body in server.requests]
    assert len(asked) == len(described) and all("[[" in each and "Words: " in each for each in asked)


def test_an_annotator_can_rate_the_sweep(server, smoke):
    server.replies = ["**Rating:** 7"]
    settings = load_settings("smoke", server.overrides + " rater=annotator")
    table = granularity.granularity_stage(settings, smoke.store).tables["granularity"]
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


@pytest.mark.parametrize("name", ["Topic ", "[topic]", "the topic or role, in 2 to 4 words"])
def test_a_name_that_repeats_the_prompt_is_rejected(name):
    with pytest.raises(ValueError):
        parse_description(f"Name: {name}\nDescription: The main subject of discussion or focus.")


def test_a_name_loses_its_brackets():
    assert parse_description("Name: [metals]\nDescription: Iron and other metals.")[0] == "metals"


def test_an_endpoint_is_asked_for_the_opening_words(server, tmp_path):
    server.replies = ["Name: Metals"]
    annotator = annotator_for(load_settings("smoke", server.overrides), Store({}, tmp_path))
    assert annotator.ask(["Name it."], str, "Name:") == annotator.ask(["Name it."], str) == ["Name: Metals"]
    first, second = (body["messages"][0]["content"] for _, body in server.requests)
    assert first.endswith('must begin with "Name:".') and second == "Name it."


def test_a_reasoning_model_behind_a_rate_limit(server, tmp_path):
    def refusal(status, message):
        return status, {"error": {"message": message}}

    server.replies = [
        *[refusal(429, "Slow down.")] * 5,
        refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
        refusal(400, "'temperature' does not support 0.3 with this model."),
        (200, {"choices": [{"message": {"content": None}, "finish_reason": "length"}]}),
        "<think>Maybe Choice: A</think>Choice: B",
    ]
    annotator = annotator_for(load_settings("smoke", server.overrides), Store({}, tmp_path))
    assert annotator.ask(["Which?"], _letter) == ["B"]
    last = server.requests[-1][1]
    assert last["max_completion_tokens"] == 320 and not {"max_tokens", "temperature"} & set(last)


@pytest.mark.parametrize("command", ["run", "atlas"])
def test_a_silent_endpoint_stops_the_run_before_any_work(command, server, tmp_path, capsys):
    server.shutdown()
    server.server_close()
    settings = [f"--set={each}" for each in server.overrides.split()]
    assert main([command, "--profile", "smoke", "--out", str(tmp_path), *settings]) == 2
    out, err = capsys.readouterr()
    assert "nothing answers" in err and "running" not in out


@pytest.fixture
def busy_server():
    "Like vLLM, it takes many requests at once. `answer` turns a request into a status and a body."

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = httpd.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as httpd:
        httpd.overrides = f"annotator=judge annotator_url=http://127.0.0.1:{httpd.server_port}/v1"
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


def answered(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("tokens", "context", "limits"), [(4096, 16384, [4096]), (100, 16384, [100, 800, 4096]), (100, 512, [100, 800])]
)
def test_a_reply_that_never_stops_is_missing_and_the_others_arrive(
    busy_server, tmp_path, capsys, tokens, context, limits
):
    def answer(request):
        limit = request.get("max_tokens") or request["max_completion_tokens"]
        if request["messages"][0]["content"] != "Endless?":
            return answered("Yes.")
        asked.append(limit)
        too_long = 400, {"error": {"message": f"This model's maximum context length is {context} tokens."}}
        return too_long if limit > context else answered(None, "length")

    asked, busy_server.answer = [], answer
    settings = load_settings("smoke", f"{busy_server.overrides} annotator_tokens={tokens}")
    found = annotator_for(settings, Store({}, tmp_path)).ask(["Short?", "Endless?", "A longer one?"], str)
    assert found == ["Yes.", None, "Yes."] and asked == limits * settings.annotator_attempts
    assert "left 1 of 3 prompts unanswered" in capsys.readouterr().err


def test_a_context_that_is_too_small_for_the_first_request_is_named(busy_server, tmp_path):
    busy_server.answer = lambda request: (400, {"error": {"message": "The maximum context length is 8 tokens."}})
    with pytest.raises(NcmError, match="room for a prompt and annotator_tokens"):
        annotator_for(load_settings("smoke", busy_server.overrides), Store({}, tmp_path)).ask(["Why?"], str)


def test_many_requests_run_at_once_and_a_slow_one_holds_up_no_other(busy_server, tmp_path):
    together, last_asked = threading.Barrier(64, timeout=30), threading.Event()

    def answer(request):
        number = int(request["messages"][0]["content"])
        with contextlib.suppress(threading.BrokenBarrierError):
            if number < 64:
                together.wait()
        if number == 69:
            last_asked.set()
        return answered(str(number) if number or last_asked.wait(30) else "-1")

    busy_server.answer = answer
    annotator = annotator_for(load_settings("smoke", busy_server.overrides), Store({}, tmp_path))
    assert annotator.ask([str(number) for number in range(70)], int) == list(range(70)) and not together.broken
