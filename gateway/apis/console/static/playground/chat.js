// The one conversation: it asks for replies, and is kept through a reload.

import { streamChat } from "../shared/api.js";
import { $, say } from "../shared/dom.js";
import { load, save } from "../shared/saved.js";
import { addDelta, emptyReply, hasContent, requestFor } from "./turns.js";

// `attached` are the images of the message that is being written.
export const chat = load("chat") ?? { turns: [], attached: [] };
for (const turn of chat.turns) if (turn.state === "running") turn.state = "reloaded";

let running = null;
// A browser cuts its connections as it leaves the page, which is no fault of the server's.
let isLeaving = false;

export const isRunning = () => Boolean(running);
export const stop = () => running?.abort();

// Adds a reply to the turns. If it fails before any of it has come, it is taken out and this throws.
export async function addReply(options, notes, onChange) {
  const [turns, reply] = [chat.turns, { ...emptyReply(options), notes }];
  const request = requestFor(options, turns);
  turns.push(reply);
  running = new AbortController();
  isLeaving = false;
  onChange();
  try {
    reply.ending = await streamChat(request, {
      signal: running.signal,
      onOpen: (response) => noteUnenforced(reply, response.headers.get("x-unenforced-keywords")),
      onDelta: (delta) => {
        addDelta(reply, delta);
        onChange();
      },
    });
    reply.state = "done";
    // Some upstreams write nothing for a call that has no arguments.
    if (reply.ending.reason === "tool_calls") for (const call of reply.calls) call.arguments ||= "{}";
  } catch (error) {
    if (error.name === "AbortError") reply.state = "stopped";
    else if (isLeaving) reply.state = "reloaded";
    else if (hasContent(reply)) Object.assign(reply, { state: "failed", error: error.message });
    else {
      turns.pop();
      throw error;
    }
  } finally {
    running = null;
  }
}

function noteUnenforced(reply, keywords) {
  if (keywords) reply.notes.unshift(`Not enforced: ${keywords}. The reply may break that part of the schema.`);
}

// Images go first when the browser has no room for all of it.
export function keepChat() {
  const bare = (images) => images?.map(({ name }) => ({ name }));
  const withoutImages = () => ({ turns: chat.turns.map((turn) => ({ ...turn, images: bare(turn.images) })), attached: [] });
  const lost = save("chat", chat) ? "" : save("chat", withoutImages()) ? "images" : "latest messages";
  say($("#chat-unsaved"), lost && `This chat is too large for the browser to keep. A reload would lose its ${lost}.`);
  return !lost;
}

addEventListener("pagehide", keepChat);
addEventListener("beforeunload", (event) => {
  isLeaving = keepChat();
  if (!isLeaving) event.preventDefault();
});
