// The list from which the user chooses a model or an adapter.

import { element, setText } from "./dom.js";

const list = element("model");

export const chosenModel = () => list.value;

export function showModels(models) {
  const chosen = list.value;
  // Making the same options anew would close the list under the user's hand.
  if (models.length !== list.length || models.some(({ id }, index) => id !== list[index].value)) {
    list.replaceChildren(...models.map(({ id }) => new Option("", id, false, id === chosen)));
  }
  models.forEach(({ id, parent, loaded }, index) => {
    const notes = [parent && `adapter of ${parent}`, !loaded && "not loaded"].filter(Boolean).join(", ");
    setText(list[index], notes ? `${id} (${notes})` : id);
  });
}

// The kind of a model is known only while it is loaded.
export function describeModel({ generates, has_chat_template } = {}) {
  let note = "";
  if (generates === false) note = "This model embeds or ranks texts, and cannot answer a prompt.";
  else if (has_chat_template === false) note = "This model has no chat template, so it continues the text.";
  setText(element("model-note"), note);
}
