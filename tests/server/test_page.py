"""The page at /, in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from paceline.server.options import ServerOptions
from paceline.server.service import Front
from tests.engines import greedy, runtime_with
from tests.server.servers import NAME, Turnstile, eventually, read_metrics, serving, serving_slots, slot_on_thread
from tests.spec_decode.remote.fleet import drafter_thread, free_address, target_of
from tests.spec_decode.remote.patience import expect_no_drafter_at_start

MARKUP = '<img src=x onerror="window.broken=1"><script>window.broken=1</script>&amp;'
KEY = "secret"
PHONE, LAPTOP = {"width": 390, "height": 720}, {"width": 1366, "height": 640}
GENERATE = "**/v1/**completions"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tiny, adapters, thinker, tmp_path_factory):
    """Only the first model is loaded at the start."""
    base = shutil.copytree(tiny, tmp_path_factory.mktemp("page") / "base", ignore=shutil.ignore_patterns("*.jinja"))
    front = Front(ServerOptions(api_keys=(KEY,)))
    runtime = runtime_with(tiny, draft=(tiny, "lookup"), draft_tokens=3, lora_modules={MARKUP: adapters["a"]})
    slots = [
        slot_on_thread(runtime, front, reloads=False),
        slot_on_thread(runtime_with(thinker, draft="none"), front, "thinker"),
        slot_on_thread(runtime_with(base, draft="none"), front, "base"),
    ]
    with serving_slots(front, slots, runtime) as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture(scope="module")
def tab(browser):
    """The tests share it, since a new one takes as long as a test."""
    with browser.new_context() as context:
        yield context.new_page()


@contextmanager
def opened(page, server):
    """The browser itself adds the key, so to the page the server has none until a test takes that away."""
    page.context.set_extra_http_headers({"x-api-key": KEY})
    page.context.set_offline(False)
    page.set_viewport_size(LAPTOP)
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith(server.url) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(server.url)
        expect(page.locator("#engine")).not_to_be_empty()
        yield page
    finally:
        page.goto("about:blank")
        page.unroute_all(behavior="ignoreErrors")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def page(tab, server):
    with opened(tab, server):
        yield tab


@pytest.fixture
def turnstile(server):
    engine = server.runtime.engine
    turnstile = Turnstile(engine)
    yield turnstile
    turnstile.open()
    server.wait_until_idle()
    del engine.step


def send(page, prompt, most=5):
    """Returns the request's body."""
    page.fill("#most", str(most))
    page.fill("#prompt", prompt)
    with page.expect_request(GENERATE) as sent:
        page.keyboard.press("Control+Enter")
    return sent.value.post_data_json


def wait_for_the_end(page):
    page.wait_for_selector("#send[aria-disabled=false]")


def chat(page, prompt, most=5):
    body = send(page, prompt, most)
    wait_for_the_end(page)
    return body


def last(page, part):
    return page.locator(f"article:last-child .{part}")


def conversation(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def script_once(page, *deltas, drafters=None):
    """Answers the next request with these pairs of tokens and a delta. With no `drafters`, the stream is cut off."""
    origins = {str: "target", tuple: "model"}  # A token in a tuple was drafted.
    chunks = [
        {"choices": [{"delta": delta, "token_origins": [
            {"text": "".join(token), "origin": origins[type(token)], "partial": False} for token in tokens
        ]}]}
        for tokens, delta in deltas
    ]  # fmt: skip
    if drafters is not None:
        chunks.append(
            {"choices": [], "metrics": {"speculative_decoding": {"num_accepted_tokens_per_drafter": drafters}}}
        )
    lines = [*map(json.dumps, chunks), *["[DONE]"] * (drafters is not None)]
    page.route(GENERATE, lambda route: route.fulfill(body="".join(f"data: {line}\n\n" for line in lines)), times=1)


def test_a_conversation_goes_on_until_a_new_one_begins(page, plain):
    chat(page, "Hello", 9)
    (first,) = plain.chat(conversation("Hello"), greedy(9))
    assert chat(page, "And then?", 1)["messages"] == conversation("Hello", first.text, "And then?")
    expect(last(page, "outcome")).to_have_text("Cut off at the token limit, 1 token.")

    page.fill("#most", "7")
    page.get_by_role("button", name="Answer again").click()
    expect(last(page, "outcome")).to_contain_text("7 tokens")
    (second,) = plain.chat(conversation("Hello", first.text, "And then?"), greedy(7))
    assert page.locator(".prompt, .answer").all_text_contents() == ["Hello", first.text, "And then?", second.text]

    page.fill("#prompt", "half a thought")
    page.get_by_role("button", name="New conversation").click()
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value("half a thought")
    assert chat(page, "x" * 236, 250)["messages"] == conversation("x" * 236)
    expect(last(page, "outcome")).to_contain_text("Cut off at the end of the context")

    chat(page, "y" * 9999)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("more than 256 tokens.*begin a new conversation"))
    expect(page.locator("#prompt")).to_have_value("y" * 9999)
    expect(page.locator(".prompt")).to_have_text(["x" * 236])


def test_models_are_chosen_from_a_list_and_load_only_for_a_prompt(page, server, plain):
    models, options = page.get_by_label("Model", exact=True), page.locator("option")
    expect(options).to_have_text([NAME, f"{MARKUP} (adapter of {NAME})", "thinker (not loaded)", "base (not loaded)"])
    models.select_option("thinker")
    expect(page.locator("#engine")).to_contain_text("not loaded")
    expect(page.locator("#charts")).to_be_hidden()
    assert not server.slots[1].loaded
    held = []
    page.route(GENERATE, lambda route: held.append(route), times=1)
    send(page, "Hello", 20)
    expect(last(page, "outcome")).to_have_text("Loading the model…")
    held.pop().continue_()
    wait_for_the_end(page)
    assert page.locator(".answerer, .thinking, .answer").all_text_contents() == ["thinker", "hm", "ok"]
    expect(options.nth(2)).to_have_text("thinker")
    expect(page.locator("#charts")).to_be_visible()

    models.select_option("base")  # That it has no chat template shows only once it is loaded.
    assert chat(page, "More")["messages"] == conversation("Hello", "ok", "More")
    (continued,) = plain.generate("Hellook\nMore", greedy(5))
    assert page.locator(".answerer, .answer").all_text_contents() == ["thinker", "ok", "base", continued.text]
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.locator("#model-note")).to_contain_text("no chat template")
    assert chat(page, "Last")["prompt"] == f"Hellook\nMore{continued.text}\nLast"

    embedder = {"loaded": True, "generates": False, "engine": "an embedder"}
    page.route("**/page/state?model=thinker", lambda route: route.fulfill(json=embedder))
    models.select_option("thinker")
    expect(page.locator("#model-note")).to_contain_text("cannot answer a prompt")
    expect(page.locator("#charts")).to_be_hidden()


def test_stopping_frees_the_request_and_loses_nothing(page, server, turnstile):
    page.get_by_label("Drafting").uncheck()
    send(page, "Hello", 200)
    turnstile.allow(3)
    expect(last(page, "legend li:visible")).to_have_text(["The target's own 3"])
    expect(page.locator("#kv b")).not_to_have_text("0.0%")
    page.keyboard.type("Next")
    page.keyboard.press("Control+Enter")  # It is not sent during an answer.
    page.keyboard.press("Escape")
    expect(last(page, "outcome")).to_have_text("Stopped after 3 tokens.")
    eventually(lambda: not server.dispatcher.num_open_requests)
    expect(page.locator("#prompt")).to_have_value("Next")

    begun = last(page, "answer").text_content()
    for button, turns_left in ("Stop", 1), ("New conversation", 0):
        assert send(page, "Next")["messages"] == conversation("Hello", begun, "Next")
        page.keyboard.type("Meanwhile")
        page.get_by_role("button", name=button).click()
        expect(page.locator("#prompt")).to_have_value("Next\n\nMeanwhile")
        expect(page.locator("article")).to_have_count(turns_left)


def test_an_error_loses_nothing_and_clears_when_the_server_is_back(page):
    alert = page.get_by_role("alert")
    script_once(page, (["<think>", "hm"], {"reasoning": "hm"}))
    chat(page, "Hello")
    expect(alert).to_have_text("The connection ended before the answer did.")
    expect(last(page, "outcome")).to_have_text("Broken off by an error after 2 tokens.")

    page.route(GENERATE, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    page.get_by_role("button", name="Answer again").click()
    expect(alert).to_have_text("The server does not answer.")
    expect(last(page, "thinking")).to_have_text("hm")

    page.context.set_offline(True)
    assert chat(page, "Go on")["messages"] == conversation("Hello\n\nGo on")
    expect(page.locator("#stale")).to_be_visible()
    page.context.set_offline(False)
    expect(alert).to_be_empty()
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("#prompt")).to_have_value("Go on")

    page.route("**/page/state?*", lambda route: None)  # It hangs, and its time limit is shortened.
    page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 100) }")
    expect(alert).to_have_text("The server does not answer.")


def test_each_answer_keeps_its_own_figures(page, server, tiny):
    chat(page, "Hello", 40)
    expect(last(page, "outcome")).to_contain_text(re.compile(r"accepted length \d.*times the speed with no drafter"))
    counts = {
        kind: int(last(page, f"legend .{kind} + b").text_content()) for kind in ("model", "lookup", "both", "target")
    }
    assert sum(counts.values()) == 40
    expect(last(page, "drafted-by")).to_contain_text(str(tiny))
    assert ("lookup" in last(page, "drafted-by").text_content()) == bool(counts["lookup"] + counts["both"])
    expect(page.locator("#speedup b")).to_have_text(re.compile(r"^\d+\.\d\d times$"))
    expect(page.locator("#accepted path")).to_have_attribute("d", re.compile(r"^M[\d.]+ [\d.]+"))
    expect(page.locator("#rounds")).to_be_hidden()
    looks = last(page, "legend span").evaluate_all(
        "all => all.map(one => getComputedStyle(one)).map(s => [s.borderBottomStyle, s.fontWeight, s.fontStyle].join())"
    )
    assert len(set(looks)) == len(looks) == 5

    first = page.locator("article").text_content()
    state = server.http.get("/page/state", params={"model": NAME}).json()
    restarted = state | {"tokens": 0, "drafters": [{"name": MARKUP, "health": "in use", "accepted": 0}]}
    page.route("**/page/state?*", lambda route: route.fulfill(json=restarted))
    expect(page.locator("#drafters td").first).to_have_text(MARKUP)
    expect(page.locator("#accepted path")).to_have_attribute("d", "")
    page.get_by_label("Drafting").uncheck()
    chat(page, "More", 7)
    expect(last(page, "outcome")).to_have_text(
        re.compile(r"^Cut off at the token limit, 7 tokens(, [\d.]+ a second)?\.$")
    )
    expect(last(page, "drafted-by")).to_be_empty()
    assert page.locator("article").first.text_content() == first


def test_text_stays_text_and_thinking_has_no_markers(page):
    script_once(
        page,
        (["<think>", "\n"], {}),
        ([("a",), (" <",)], {"reasoning": "a"}),
        (["b", (MARKUP,), "\n", "</think>", "\n\n", ("think",)], {"reasoning": f" <b{MARKUP}", "content": "think"}),
        ([MARKUP], {"content": MARKUP}),
        drafters={MARKUP: 1},
    )
    page.get_by_label("Model", exact=True).select_option(MARKUP)
    assert chat(page, MARKUP)["model"] == MARKUP
    texts = [last(page, part).text_content() for part in ("prompt", "answerer", "thinking", "answer", "drafted-by")]
    assert texts == [MARKUP, MARKUP, f"a <b{MARKUP}", f"think{MARKUP}", f"Drafted by {MARKUP}."]
    assert last(page, "thinking .model").all_text_contents() == ["a", " <", MARKUP]
    assert last(page, "answer .model").all_text_contents() == ["think"]
    assert (page.locator("img").count(), page.evaluate("window.broken")) == (0, None)


def test_the_key_is_asked_for_without_taking_the_focus_from_a_prompt(page):
    alert, key, prompt = page.get_by_role("alert"), page.get_by_label("API key"), page.locator("#prompt")
    prompt.fill("Hel")
    page.context.set_extra_http_headers({})
    expect(alert).to_have_text("This server needs its API key.")
    page.keyboard.type("lo")
    expect(prompt).to_have_value("Hello")
    key.fill(KEY)  # Sending takes a key that was only typed.
    assert chat(page, "Hello")["messages"] == conversation("Hello")
    expect(last(page, "outcome")).to_contain_text("5 tokens")
    expect(alert).to_be_empty()

    page.reload()  # From here on, by keyboard alone.
    expect(key).to_be_focused()
    for pasted, reason in (f"Bearer {KEY}", "Character 7 is a space"), (f"{KEY}\u200b", "Character 7 is U+200B"):
        page.keyboard.press("Control+A")
        page.keyboard.insert_text(pasted)
        page.keyboard.press("Enter")
        expect(page.locator("#key-flaw")).to_contain_text(reason)
    page.keyboard.press("Control+A")
    page.keyboard.type(f'"{KEY}"\n')
    expect(alert).to_have_text("That API key was refused. Try it without the quotes.")
    page.keyboard.type(f" {KEY} \n")
    expect(prompt).to_be_focused()
    expect(alert).to_be_empty()
    for press in [*["Tab"] * 6, "Control+A", "3", "Enter"]:
        page.keyboard.press(press)
    expect(last(page, "outcome")).to_contain_text("3 tokens")


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_the_newest_tokens_and_the_controls_stay_in_view(page, turnstile, size):
    page.set_viewport_size(size)
    script_once(page, *[(["line\n"], {"content": "line\n"})] * 30, drafters={"ipc:///" + "long" * 30: 1})
    chat(page, "Hello")
    page.get_by_label("Drafting").uncheck()
    send(page, "More", 40)
    turnstile.allow(20)
    expect(last(page, "legend .target + b")).to_have_text("20")
    expect(last(page, "outcome")).to_be_in_viewport(ratio=1)
    expect(last(page, "answer span").last).to_be_in_viewport()
    controls = page.locator("button:visible, select, input[type=number], .drafting").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().toJSON())"
    )
    assert all(box["top"] >= 0 and box["bottom"] <= size["height"] for box in controls)
    assert size != PHONE or min(box["height"] for box in controls) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]

    # A user who has scrolled back is left there.
    page.locator("#conversation").evaluate("box => new Promise(done => { box.onscroll = done; box.scrollTop = 0 })")
    turnstile.open()
    wait_for_the_end(page)
    expect(page.locator(".prompt").first).to_be_in_viewport()
    chat(page, "x" * 999)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(last(page, "outcome")).to_be_in_viewport(ratio=1)


def test_remote_drafters_are_named_only_for_what_they_drafted(tab, tiny, patient_target, monkeypatch):
    expect_no_drafter_at_start(monkeypatch)
    address, absent = free_address(), free_address()
    with target_of(tiny, address, absent) as target, serving(target) as server, opened(tab, server) as page:
        expect(page.locator("#health b")).to_have_text("0 of 2")
        expect(page.locator("#drafters td").first).to_have_text(f"a remote drafter at {address}")
        with drafter_thread(tiny, address=address):
            expect(page.locator("#drafters")).to_contain_text("in use")
            chat(page, "Hello", 50)
            accepted = int(read_metrics(server.http)[f"spec_decode_num_accepted_tokens_per_drafter_total[{tiny}]"])
            expect(last(page, "drafted-by")).to_have_text(f"Drafted by {tiny}.")
            cells = page.locator("#drafters tr:first-child td")
            expect(cells).to_have_text([f"{tiny} at {address}", "in use", str(accepted)])
            rounds = target.remote.modes.rounds
            expect(page.locator("#rounds b")).to_contain_text(f"round {sum(rounds.values())}:")
            marks = [page.locator(f"#rounds .{mark}").count() for mark in ("filled", "hollow")]
            assert marks == [rounds["parallel"], rounds["ordinary"]]
        expect(cells.nth(1)).to_contain_text("down: ")
        chat(page, "More", 9)
        expect(page.locator(".drafted-by")).to_have_text([f"Drafted by {tiny}.", ""])
