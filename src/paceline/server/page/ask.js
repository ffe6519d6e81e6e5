// Sends a conversation to a model, and streams the answer into its last turn.

import { readState, streamEvents } from "./api.js";

// Many templates refuse an empty message, or two of the user's in a row. So a prompt with no answer joins the next.
function messagesOf(turns) {
  const messages = [];
  for (const { prompt, answer } of turns) {
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${prompt}`;
    else messages.push({ role: "user", content: prompt });
    if (answer) messages.push({ role: "assistant", content: answer });
  }
  return messages;
}

const textOf = (turns) => turns.map(({ prompt, answer }) => prompt + answer).join("\n");

async function stream(turns, settings, chats, signal) {
  const turn = turns.at(-1);
  const body = {
    model: turn.model,
    ...(chats ? { messages: messagesOf(turns) } : { prompt: textOf(turns) }),
    ...settings,
    return_token_origins: true,
    stream: true,
    stream_options: { include_usage: true },
  };
  for await (const { choices, metrics } of streamEvents(`v1/${chats ? "chat/" : ""}completions`, body, signal)) {
    if (metrics) turn.finish(metrics, settings.max_tokens);
    else turn.add(choices[0]);
  }
}

// `state` is the model's, as far as it is known.
export async function ask(turns, settings, state, signal) {
  const turn = turns.at(-1), chats = state?.has_chat_template;
  turn.showProgress(state?.loaded === false ? "Loading the model…" : "Waiting for the first token…");
  try {
    await stream(turns, settings, chats ?? true, signal);
  } catch (error) {
    // Whether a model has a chat template is known once it is loaded, which even a refused request brings about.
    const mayLackTemplate = chats === undefined && error.status === 400;
    if (!mayLackTemplate || (await readState(turn.model)).has_chat_template !== false) throw error;
    await stream(turns, settings, false, signal);
  }
}
