// Whatever comes from the server goes into the page as textContent, never as markup.

import { POINTS, drawHistory, drawRounds } from "./charts.js";

const POLL_MS = 500;
// Rates are averaged over this many polls, because one step can take longer than one poll.
const SMOOTHING = 3;
const ORIGINS = {
  model: "drafted by the model",
  lookup: "drafted by prompt lookup",
  both: "drafted by both",
  target: "the target's own",
};

const element = (id) => document.getElementById(id);
let key = ""; // The API key is kept nowhere else, so a reload forgets it.
let states = [];
let activeRequest = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    askForKey();
    throw new Error(key ? "That API key was refused." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function askForKey() {
  if (!element("unlock").hidden) return;
  element("unlock").hidden = false;
  element("key").select();
}

function setText(node, text) {
  // Writing the same text again would make a screen reader repeat it.
  if (node.textContent !== text) node.textContent = text;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (buffer + part.value).split("\n\n");
    buffer = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function showTokens(tokens) {
  const answer = element("answer");
  const follows = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 40;
  for (const { text, origin, partial } of tokens) {
    const kinds = partial ? [origin, "partial"] : [origin];
    const span = document.createElement("span");
    span.textContent = text;
    span.className = kinds.join(" ");
    span.title = ORIGINS[origin] + (partial ? ", verified partially" : "");
    answer.append(span);
    for (const kind of kinds) element(`count-${kind}`).textContent++;
  }
  if (follows) answer.scrollTop = answer.scrollHeight;
}

async function stream(signal) {
  const prompt = element("prompt").value;
  const chats = states.at(-1)?.has_chat_template ?? true;
  const body = JSON.stringify({
    ...(chats ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    temperature: element("temperature").valueAsNumber,
    max_tokens: element("most").valueAsNumber,
    speculative: element("drafting").checked,
    return_token_origins: true,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call(chats ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
  let first = null, later = 0, totals;
  for await (const event of events(response)) {
    const tokens = event.choices[0]?.token_origins ?? [];
    showTokens(tokens);
    later += first === null ? 0 : tokens.length;
    first ??= performance.now();
    totals = event;
  }
  const { speculative_decoding: drafts, partial_verification: partial } = totals.metrics;
  return [
    `${totals.usage.completion_tokens} tokens`,
    later && `${((1000 * later) / (performance.now() - first)).toFixed(1)} a second`,
    drafts.num_spec_steps && `accepted length ${drafts.mean_acceptance_length.toFixed(2)}`,
    partial?.num_checked_tokens && `drift ${(100 * partial.drift).toFixed(1)}%`,
  ].filter(Boolean).join(", ");
}

async function ask() {
  activeRequest?.abort();
  const controller = (activeRequest = new AbortController());
  const report = (text, failed) => {
    if (controller !== activeRequest) return;
    element("outcome").textContent = text;
    element("outcome").className = failed ? "failed" : "";
  };
  element("answer").replaceChildren();
  for (const count of element("legend").querySelectorAll("b")) count.textContent = 0;
  report("Answering…");
  try {
    report(await stream(controller.signal));
  } catch (error) {
    report(controller.signal.aborted ? "Stopped." : `Error: ${error.message}`, !controller.signal.aborted);
  }
}

function showState() {
  const now = states.at(-1), shown = states.slice(-POINTS), span = `${(POINTS * POLL_MS) / 1000} s ago`;
  const ratios = (top, bottom) =>
    shown.map((state) => {
      const before = states[Math.max(0, states.indexOf(state) - SMOOTHING)];
      return state[bottom] > before[bottom] ? (state[top] - before[top]) / (state[bottom] - before[bottom]) : null;
    });
  const rates = ratios("tokens", "seconds");
  const lengths = ratios("accepted", "drafts").map((each) => (each === null ? null : 1 + each));
  const usage = shown.map((state) => 100 * state.kv_usage);
  const working = shown.map((state) => state.drafters.filter((drafter) => drafter.health !== "down").length);
  const draw = (id, values, caption, least, label) => drawHistory(element(id), values, { caption, span, least, label });
  draw("throughput", rates, (rates.at(-1) ?? 0).toFixed(1), 10);
  draw("accepted", lengths, lengths.at(-1)?.toFixed(2) ?? "no drafts now", 4);
  draw("kv", usage, `${usage.at(-1).toFixed(1)}%`, 2, (value) => `${value}%`);
  draw("health", working, `${working.at(-1)} of ${now.drafters.length}`, Math.max(2, now.drafters.length));
  drawRounds(element("rounds"), now.rounds);

  setText(element("engine"), now.engine);
  const rows = element("drafters");
  while (rows.rows.length > now.drafters.length) rows.deleteRow(-1);
  now.drafters.forEach(({ name, health, problem }, index) => {
    const row = rows.rows[index] ?? rows.insertRow();
    [name, problem ? `${health}: ${problem}` : health].forEach((text, at) => setText(row.cells[at] ?? row.insertCell(), text));
  });
}

async function poll() {
  try {
    if (element("unlock").hidden) {
      const state = await (await call("page/state")).json();
      const restarted = state.tokens < states.at(-1)?.tokens;
      states = [...(restarted ? [] : states.slice(-POINTS - SMOOTHING)), state];
      showState();
      setText(element("trouble"), "");
    }
  } catch (error) {
    setText(element("trouble"), error instanceof TypeError ? "The server does not answer." : error.message);
  }
  setTimeout(poll, POLL_MS);
}

element("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  element("unlock").hidden = true;
  element("prompt").focus();
});
element("stop").addEventListener("click", () => activeRequest?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") activeRequest?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("ask").requestSubmit();
});
poll();
