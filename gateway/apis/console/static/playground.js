// The chat page.

import { schemaFormat, streamChat } from "./api.js";
import { $, attempt, count, counted, el, following, hint, joined, numbersOf, parseSchema, say } from "./dom.js";
import * as snippets from "./snippets.js";

const settings = $("#chat-settings");
const draft = $("#message");
const log = $("#messages");
const errors = $("#chat-error");
let history = [];
let running = null;

function requestFor(messages) {
  const { model, system, schema } = settings.elements;
  const opening = system.value ? [{ role: "system", content: system.value }] : [];
  const request = { model: model.value, messages: [...opening, ...messages], ...numbersOf(settings.elements) };
  if (schema.value.trim()) request.response_format = schemaFormat(parseSchema(schema.value));
  return request;
}

function addMessage(role, content) {
  const text = el("div", { className: "text" }, content);
  const message = el("div", { className: `message ${role}` }, text);
  log.append(message);
  log.scrollTop = log.scrollHeight;
  return message;
}

function addDelta(reply, delta) {
  if (delta.reasoning_content) {
    if (!$("details", reply)) reply.prepend(el("details", { open: true }, el("summary", {}, "Reasoning")));
    $("details", reply).append(delta.reasoning_content);
  }
  if (delta.content) $(".text", reply).append(delta.content);
}

function summary({ usage, timings, reason }) {
  return joined(
    counted(usage.completion_tokens, "token"),
    `${timings.tokens_per_second.toFixed(1)} tokens/s`,
    `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
    reason === "length" && "cut at the token limit",
  );
}

async function send() {
  const question = { role: "user", content: draft.value };
  const request = requestFor([...history, question]);
  const [turns, asked, reply] = [history, addMessage("user", question.content), addMessage("assistant", "")];
  draft.value = "";
  setRunning(new AbortController());
  let ending = "Stopped";
  try {
    const onDelta = (delta) => following(log, () => addDelta(reply, delta));
    ending = summary(await streamChat(request, running.signal, onDelta));
  } catch (error) {
    if (error.name !== "AbortError") {
      // The question goes back into the box, to be sent again.
      asked.remove();
      reply.remove();
      draft.value = question.content + draft.value;
      throw error;
    }
  } finally {
    setRunning(null);
  }
  const content = $(".text", reply).textContent;
  if (content) turns.push(question, { role: "assistant", content });
  following(log, () => reply.append(hint(ending)));
}

function setRunning(controller) {
  running = controller;
  if (["send", "stop"].includes(document.activeElement.id)) draft.focus();
  $("#send").disabled = Boolean(controller);
  $("#stop").disabled = !controller;
  // A screen reader then reads the reply once, and not at every token.
  log.ariaBusy = String(Boolean(controller));
}

// For the message in the box, or else the last one that was sent.
function showCode() {
  const isNew = draft.value.trim() || !history.length;
  const next = { role: "user", content: draft.value || "Hello!" };
  const request = requestFor(isNew ? [...history, next] : history.slice(0, -1));
  const dialog = $("#code-dialog");
  const language = $("select", dialog);
  language.onchange = () => ($("pre", dialog).textContent = snippets[language.value](request));
  language.onchange();
  dialog.showModal();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running && draft.value.trim() && settings.reportValidity()) attempt(errors, send);
};
draft.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("#composer").requestSubmit();
  }
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("#page-playground").hidden && !$("dialog[open]")) running?.abort();
});
$("#stop").onclick = () => running?.abort();
$("#show-code").onclick = () => attempt(errors, showCode);
$("#clear").onclick = () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  say(errors);
  draft.focus();
};
