// The chat page.

import { call, refreshNow } from "../shared/api.js";
import { $, fill, following, listIn, say } from "../shared/dom.js";
import { attempt, whileBusy } from "../shared/forms.js";
import { isUpstream, modelNamed, needsKey } from "../shared/session.js";
import { counted } from "../shared/words.js";
import { addReply, chat, isRunning, keepChat, stop } from "./chat.js";
import { draft, hasDraft, returnDraft, showComposer, takeDraft } from "./composer.js";
import { form, notesOn, readOptions, showSettings } from "./settings.js";
import * as snippets from "./snippets.js";
import { question, requestFor } from "./turns.js";
import { questionView, ReplyView } from "./views.js";
import * as voice from "./voice.js";

const log = $("#messages");
const errors = $("#chat-error");
let cleared = [];

const actions = {
  abilities: (reply) => ({
    goOn: reply === chat.turns.at(-1) && !isRunning(),
    listen: voice.canSpeak(),
    showPrompt: !isUpstream(modelNamed(reply.options.model)),
  }),
  sendResults: () => ask(() => {}),
  retry: () =>
    ask((turns) => {
      const old = turns.pop();
      return () => turns.push(old);
    }),
  listen,
  showPrompt: (button, reply) => whileBusy(button, () => attempt(errors, () => showPrompt(reply))),
};
const showTurns = listIn(log, (turn) => (turn.role === "user" ? questionView(turn) : new ReplyView(actions)));

export function refresh() {
  showSettings();
  voice.showVoices();
  showComposer();
  show();
}

function show() {
  // The button that has the focus may be about to go.
  const focused = document.activeElement;
  following(log, () => showTurns(chat.turns));
  $("#send").hidden = isRunning();
  $("#stop").hidden = !isRunning();
  $("#restore").hidden = Boolean(chat.turns.length) || !cleared.length;
  // A screen reader then reads the reply once, and not at every token.
  log.ariaBusy = String(isRunning());
  if (focused.hidden || !focused.isConnected) draft.focus();
}

// `prepare` changes the turns, and may give a function that undoes that if no reply comes.
function ask(prepare) {
  if (isRunning() || !form.reportValidity()) return;
  attempt(errors, async () => {
    const options = readOptions();
    const undo = prepare(chat.turns);
    const replied = addReply(options, notesOn(options), show);
    log.scrollTop = log.scrollHeight;
    try {
      await replied;
    } catch (error) {
      undo?.();
      if (error.status === 404) refreshNow();
      throw error;
    } finally {
      show();
      keepChat();
    }
  });
}

function sendDraft(turns) {
  turns.push(takeDraft());
  return () => returnDraft(turns.pop());
}

async function listen(button, text) {
  if (button.ariaPressed) return voice.stopReading();
  fill(button, "Stop listening").ariaPressed = "true";
  await attempt(errors, () => voice.readAloud(text));
  fill(button, "Listen").ariaPressed = null;
}

async function showPrompt(reply) {
  const body = requestFor(reply.options, chat.turns.slice(0, chat.turns.indexOf(reply)));
  const { prompt, count } = await call("apply-template", { body });
  const dialog = $("#prompt-dialog");
  const billed = reply.ending?.usage?.prompt_tokens ?? count;
  const change = billed === count ? "" : ` It had ${billed} then, so the model or its template has changed since.`;
  fill($(".hint", dialog), `${counted(count, "token")}, made again from the same request.${change}`);
  fill($("pre", dialog), prompt);
  dialog.showModal();
}

// For the message in the box, or else for the last reply.
function showCode() {
  const next = question(draft.value || (hasDraft() ? "" : "Hello!"), chat.attached);
  const request = requestFor(readOptions(), hasDraft() || !chat.turns.length ? [...chat.turns, next] : chat.turns.slice(0, -1));
  const dialog = $("#code-dialog");
  const language = $("select", dialog);
  language.onchange = () => fill($("pre", dialog), snippets[language.value](request, needsKey()));
  language.onchange();
  $(".notice", dialog).hidden = !needsKey();
  dialog.showModal();
}

function replaceTurns(turns) {
  stop();
  voice.stopReading();
  if (chat.turns.length) cleared = chat.turns;
  chat.turns = turns;
  say(errors);
  show();
  keepChat();
  draft.focus();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (hasDraft()) ask(sendDraft);
};
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || $("#page-playground").hidden || $("dialog[open]")) return;
  stop();
  voice.stopReading();
  voice.endRecording();
});
form.onchange = (event) => event.target.matches("select") && refresh();
$("#stop").onclick = stop;
$("#show-code").onclick = () => attempt(errors, showCode);
$("#clear").onclick = () => replaceTurns([]);
$("#restore").onclick = () => replaceTurns(cleared);
showComposer();
show();
requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
