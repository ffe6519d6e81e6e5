// Holds the conversation, polls the server, and connects the controls.

import { explain, readModels, readState } from "./api.js";
import { ask } from "./ask.js";
import { element, followEnd, setText } from "./dom.js";
import { POLL_MS, clearFigures, markFiguresOld, showFigures } from "./figures.js";
import { askForKey, needsKey, stopAskingForKey, takeTypedKey } from "./key.js";
import { chosenModel, describeModel, showModels } from "./models.js";
import { Turn } from "./turn.js";

// Each refusal is a line in the server's log, so the page asks less often while it has no valid key.
const LOCKED_POLL_MS = 4000;

const promptBox = element("prompt");
const scrollToEnd = followEnd(element("conversation"), element("turns"));
let turns = [];
let activeRequest = null;
let state = null; // of the chosen model
let pollError = null, requestError = null;
let numPolls = 0, nextPoll;

function showErrors() {
  const error = pollError ?? requestError;
  const advice = error?.code === "context_length_exceeded" && turns.length ? ". Or begin a new conversation." : "";
  setText(element("trouble"), error ? explain(error) + advice : "");
}

function showConversation() {
  const list = element("turns"), nodes = turns.map(({ node }) => node);
  // The turns that stay are left in place, with the user's selection and focus.
  for (const node of [...list.children]) if (!nodes.includes(node)) node.remove();
  list.append(...nodes.slice(list.children.length));
  // A button that is really disabled would drop the focus.
  element("send").ariaDisabled = Boolean(activeRequest);
  element("stop").ariaDisabled = !activeRequest;
  element("again").ariaDisabled = Boolean(activeRequest) || !turns.length;
  showErrors();
}

// Answers the prompt after the `earlier` turns. If no token comes, the conversation stays as it was and `undo` is run.
async function answer(earlier, prompt, undo = () => {}) {
  const before = turns, request = (activeRequest = new AbortController());
  const settings = {
    temperature: element("temperature").valueAsNumber,
    max_tokens: element("most").valueAsNumber,
    speculative: element("drafting").checked,
  };
  const turn = new Turn(prompt, chosenModel()), sent = (turns = [...earlier, turn]);
  requestError = null;
  showConversation();
  element("chat").scrollIntoView({ block: "nearest" });
  scrollToEnd();
  try {
    await ask(sent, settings, state, request.signal);
  } catch (error) {
    if (!request.signal.aborted) requestError = error;
    turn.endEarly(request.signal.aborted ? "Stopped" : "Broken off by an error");
    if (!turn.numTokens) {
      if (turns === sent) turns = before; // unless a new conversation has begun
      undo();
    }
  }
  activeRequest = null;
  showConversation();
}

async function send() {
  // A key that was only typed counts, and the models cannot be listed without it.
  if (takeTypedKey() || !chosenModel()) await poll();
  const prompt = promptBox.value;
  if (activeRequest || !prompt || !chosenModel()) return;
  promptBox.value = "";
  answer(turns, prompt, () => (promptBox.value = [prompt, promptBox.value].filter(Boolean).join("\n\n")));
}

function answerAgain() {
  if (activeRequest || !turns.length) return;
  if ([element("temperature"), element("most")].every((field) => field.reportValidity())) {
    answer(turns.slice(0, -1), turns.at(-1).prompt);
  }
}

function beginConversation() {
  activeRequest?.abort();
  turns = [];
  requestError = null;
  showConversation();
  promptBox.focus();
}

// Listing the models is a line in the server's log, so it is done only when there is a sign that the list has changed.
async function poll({ listsModels = false } = {}) {
  clearTimeout(nextPoll);
  const number = ++numPolls, model = chosenModel(), isLatest = () => number === numPolls;
  try {
    if (listsModels || pollError || !state) showModels(await readModels());
    const latest = await readState(chosenModel());
    if (state && latest.loaded !== state.loaded) showModels(await readModels());
    if (!isLatest()) return;
    // Once the server or the model is back, only a refusal of the request itself is still true.
    const isBack = pollError || (latest.loaded && state?.loaded === false);
    if (isBack && requestError?.status !== 400) requestError = null;
    pollError = null;
    state = latest;
    stopAskingForKey();
    describeModel(state);
    if (chosenModel() !== model) clearFigures();
    showFigures(state);
  } catch (error) {
    if (!isLatest()) return;
    if (error.status === 401) askForKey(!chosenModel());
    pollError = error;
    state = null;
    markFiguresOld();
  }
  showErrors();
  nextPoll = setTimeout(poll, needsKey() ? LOCKED_POLL_MS : POLL_MS);
}

element("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  if (takeTypedKey()) poll();
});
element("model").addEventListener("focus", () => poll({ listsModels: true }));
element("model").addEventListener("change", () => {
  state = requestError = null;
  describeModel();
  clearFigures();
  poll();
});
element("stop").addEventListener("click", () => activeRequest?.abort());
element("again").addEventListener("click", answerAgain);
element("new").addEventListener("click", beginConversation);
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // These keys then belong to the input method.
  if (event.key === "Escape") activeRequest?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("ask").requestSubmit();
});
showConversation();
poll();
