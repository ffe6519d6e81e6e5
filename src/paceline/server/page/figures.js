// The charts and the table of drafters, which describe all the requests of the chosen model.

import { POINTS, drawHistory, drawRounds } from "./charts.js";
import { element, setText } from "./dom.js";

export const POLL_MS = 500;
// Rates are averaged over this many polls, because one step can take longer than one poll.
const SMOOTHING = 3;

let states = [];

export function clearFigures() {
  states = [];
  setText(element("engine"), "");
  element("charts").hidden = element("stale").hidden = true;
}

export function markFiguresOld() {
  if (!states.length || !element("stale").hidden) return;
  setText(element("stale"), `These figures are old: they are from ${new Date().toLocaleTimeString()}.`);
  element("stale").hidden = false;
}

export function showFigures(state) {
  // The counters begin again when a model is loaded again, which may also have happened while the server was silent.
  if (!state.generates || state.tokens < states.at(-1)?.tokens || !element("stale").hidden) states = [];
  setText(element("engine"), state.engine ?? "This model is not loaded. Its first request loads it.");
  element("stale").hidden = true;
  element("charts").hidden = !state.generates;
  if (!state.generates) return;
  states = [...states.slice(-POINTS - SMOOTHING), state];
  drawCharts(state);
  showDrafters(state.drafters);
}

function drawCharts(now) {
  const shown = states.slice(-POINTS), span = `${(POINTS * POLL_MS) / 1000} s ago`;
  const ratios = (top, bottom) =>
    shown.map((state) => {
      const before = states[Math.max(0, states.indexOf(state) - SMOOTHING)];
      return state[bottom] > before[bottom] ? (state[top] - before[top]) / (state[bottom] - before[bottom]) : null;
    });
  const rates = ratios("tokens", "seconds");
  const lengths = ratios("accepted", "drafts").map((each) => (each === null ? null : 1 + each));
  const speedups = shown.map((state, index) => (rates[index] ? state.speedup : null));
  const usage = shown.map((state) => 100 * state.kv_usage);
  const working = shown.map((state) => state.drafters.filter((drafter) => drafter.health !== "down").length);
  const draw = (id, values, caption, least, label) => drawHistory(element(id), values, { caption, span, least, label });
  draw("throughput", rates, (rates.at(-1) ?? 0).toFixed(1), 10);
  draw("speedup", speedups, now.drafters.length ? `${now.speedup.toFixed(2)} times` : "this model has no drafter", 2);
  draw("accepted", lengths, lengths.at(-1)?.toFixed(2) ?? "no drafts now", 4);
  draw("kv", usage, `${usage.at(-1).toFixed(1)}%`, 2, (value) => `${value}%`);
  draw("health", working, `${working.at(-1)} of ${now.drafters.length}`, Math.max(2, now.drafters.length));
  element("rounds").hidden = !now.rounds;
  if (now.rounds) drawRounds(element("rounds"), now.rounds);
}

function showDrafters(drafters) {
  const rows = element("drafters");
  rows.parentElement.hidden = !drafters.length;
  while (rows.rows.length > drafters.length) rows.deleteRow(-1);
  drafters.forEach(({ name, health, problem, accepted }, index) => {
    const row = rows.rows[index] ?? rows.insertRow();
    const texts = [name, problem ? `${health}: ${problem}` : health, accepted.toLocaleString("en")];
    texts.forEach((text, at) => setText(row.cells[at] ?? row.insertCell(), text));
  });
}
