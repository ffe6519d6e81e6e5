// The API key and its form. The key is kept nowhere else, so a reload forgets it.

import { element, setText } from "./dom.js";

const form = element("unlock"), field = element("key");
let key = "";

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});
export const needsKey = () => !form.hidden;

// What it means if the server refuses a request that is sent now.
export function keyRefusal() {
  if (!key) return "This server needs its API key.";
  return `That API key was refused.${/^["'`].*["'`]$/.test(key) ? " Try it without the quotes." : ""}`;
}

// The focus moves only on a page that has just opened. Later, the field would take the rest of what the user is typing.
export function askForKey(hasJustOpened) {
  if (needsKey()) return;
  form.hidden = false;
  if (hasJustOpened && document.activeElement === document.body) field.focus();
}

export function stopAskingForKey() {
  if (form.contains(document.activeElement)) element("prompt").focus();
  form.hidden = true;
}

// The field hides its text, so the user cannot see what a paste has brought along.
function flaw(text) {
  const at = text.search(/[^!-~]/);
  if (at < 0) return "";
  const code = text.codePointAt(at).toString(16).toUpperCase().padStart(4, "0");
  const found = text[at] === " " ? "a space" : `U+${code}`;
  return `Character ${at + 1} is ${found}, but a key has only visible ASCII characters. Paste the key alone.`;
}

// Returns whether there was a key to take.
export function takeTypedKey() {
  const typed = field.value.trim();
  if (!needsKey() || !typed || flaw(typed)) return false;
  key = typed;
  if (document.activeElement === field) field.select(); // If it is refused, the next one replaces it.
  return true;
}

field.addEventListener("input", () => setText(element("key-flaw"), flaw(field.value.trim())));
