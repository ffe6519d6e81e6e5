// One prompt and its answer. All that it shows comes from its own response, so nothing later can relabel it.

import { element, setText } from "./dom.js";

const ORIGINS = {
  model: "drafted by a draft model",
  lookup: "drafted by prompt lookup",
  both: "drafted by both",
  target: "the target's own",
};

const tokensInWords = (count) => `${count.toLocaleString("en")} token${count === 1 ? "" : "s"}`;
const kindsOf = ({ origin, partial }) => (partial ? [origin, "partial"] : [origin]);

function markedText(text, token) {
  const span = document.createElement("span");
  span.textContent = text;
  if (token) {
    span.className = kindsOf(token).join(" ");
    span.title = ORIGINS[token.origin] + (token.partial ? ", verified partially" : "");
  }
  return span;
}

// Finds the tokens that spell the text of the thinking or of the answer. The server leaves markers such as <think> out
// of that text, and holds back what may begin one, so the text may come later than its tokens.
class Unshown {
  #text = "";
  #tokens = []; // for each code unit of the text

  add(token) {
    this.#text += token.text;
    for (let count = token.text.length; count; count--) this.#tokens.push(token);
  }

  // Returns the text as a span for each token. Text that the server has put in has no origin.
  take(text) {
    const start = this.#text.startsWith(text) ? 0 : this.#text.lastIndexOf(text);
    if (start < 0) return [markedText(text)];
    const tokens = this.#tokens.splice(0, start + text.length).slice(start);
    this.#text = this.#text.slice(start + text.length);
    const partOf = (token) => text.slice(tokens.indexOf(token), tokens.lastIndexOf(token) + 1);
    return [...new Set(tokens)].map((token) => markedText(partOf(token), token));
  }
}

export class Turn {
  node = element("turn").content.firstElementChild.cloneNode(true);
  answer = "";
  numTokens = 0;
  #unshown = new Unshown();
  #first = null; // when the first tokens came, and how many they were
  #isCut = false;

  constructor(prompt, model) {
    this.prompt = prompt;
    this.model = model;
    this.#part("prompt").textContent = prompt;
    this.#part("answerer").textContent = model;
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  showProgress(text) {
    setText(this.#part("outcome"), text);
  }

  // Takes a choice of a completion's stream or of a chat's.
  add({ token_origins: tokens = [], delta = {}, text = delta.content, finish_reason }) {
    for (const token of tokens) {
      this.#unshown.add(token);
      for (const kind of kindsOf(token)) {
        const entry = this.node.querySelector(`.legend .${kind}`).parentElement;
        entry.hidden = false;
        entry.querySelector("b").textContent++;
      }
    }
    if (delta.reasoning) {
      this.#part("thinking-box").hidden = false;
      this.#part("thinking").append(...this.#unshown.take(delta.reasoning));
    }
    if (text) {
      this.answer += text;
      this.#part("answer").append(...this.#unshown.take(text));
    }
    this.numTokens += tokens.length;
    this.#first ??= { at: performance.now(), numTokens: tokens.length };
    this.#isCut ||= finish_reason === "length";
    this.showProgress("Answering…");
  }

  finish({ speculative_decoding: drafts, partial_verification: partial }, maxTokens) {
    const later = this.numTokens - this.#first.numTokens, seconds = (performance.now() - this.#first.at) / 1000;
    const figures = [
      this.#isCut && `Cut off at ${this.numTokens < maxTokens ? "the end of the context" : "the token limit"}`,
      tokensInWords(this.numTokens),
      later && seconds && `${(later / seconds).toFixed(1)} a second`,
      drafts.num_spec_steps && `accepted length ${drafts.mean_acceptance_length.toFixed(2)}`,
      drafts.num_spec_steps && `${drafts.speedup.toFixed(2)} times the speed with no drafter`,
      partial?.num_checked_tokens && `drift ${(100 * partial.drift).toFixed(1)}%`,
    ];
    this.showProgress(`${figures.filter(Boolean).join(", ")}.`);
    const names = Object.keys(drafts.num_accepted_tokens_per_drafter);
    if (names.length) this.#part("drafted-by").textContent = `Drafted by ${names.join(" and ")}.`;
  }

  endEarly(how) {
    this.showProgress(`${how} after ${tokensInWords(this.numTokens)}.`);
  }
}
