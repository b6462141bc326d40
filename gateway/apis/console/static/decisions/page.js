// The decisions page. The two sides run one after the other, so neither slows the other.

import { call, streamChat } from "../shared/api.js";
import { $, $$, el, fill, following, say, terms } from "../shared/dom.js";
import { attempt, offer } from "../shared/forms.js";
import { keepFields } from "../shared/saved.js";
import { readSchema, slipsIn } from "../shared/schemas.js";
import { chatModels, idsOf, isUpstream } from "../shared/session.js";
import { count, counted, duration } from "../shared/words.js";
import { answerCard, invalidFields, objectIn } from "./answers.js";
import { loadPresets, onPresetChange } from "./presets.js";
import { rivalRequest } from "./rival.js";

// Two runs of the same request differ by this much.
const SAME_SPEED = 1.1;
// A model that is loaded already is had at once.
const LEAST_LOAD_MS = 20;

const form = $("#decision-form");
const fields = form.elements;
const [verdict, notes, errors] = ["#verdict", "#decision-notes", "#decision-error"].map((id) => $(id));
const written = $("#written pre");
const cards = $("#scored .answers");
let running = null;

export async function refresh(signal) {
  // Another server cannot score answers for us.
  offer(fields.model, idsOf(chatModels().filter((model) => !isUpstream(model))));
  await loadPresets(signal);
}

function clearResults() {
  for (const box of [verdict, notes, written, cards, ...$$("#page-decisions .figures")]) fill(box);
  say(errors);
}

const note = (text) => notes.append(el("li", {}, text));

async function timed(work) {
  const began = performance.now();
  const result = await work();
  const load = result.timings?.load_ms ?? 0;
  if (load >= LEAST_LOAD_MS) note(`Loading the model took ${duration(load)}, which is left out. A second run may be quicker still.`);
  return { ...result, milliseconds: performance.now() - began - load };
}

function showFigures(pane, result, cached, flaw) {
  const figures = {
    Time: duration(result.milliseconds),
    Passes: result.timings && count(result.timings.forward_passes),
    "Cached tokens": count(cached ?? 0),
    Valid: el("span", { className: flaw ? "bad" : "good" }, flaw ?? "Yes"),
  };
  fill($(".figures", pane), terms(figures));
}

function flawOf(streamed, object, answers) {
  if (!object) return streamed.reason === "length" ? "Cut off" : "Not JSON";
  const invalid = invalidFields(object, answers).length;
  return invalid ? `No: ${counted(invalid, "field")}` : null;
}

// How long a model rambled says nothing of how long the JSON would have taken.
function speedOf(scored, streamed, object) {
  if (!object || streamed.reason === "length") return "No fair timing";
  const ratio = streamed.milliseconds / scored.milliseconds;
  if (Math.max(ratio, 1 / ratio) < SAME_SPEED) return "About the same speed";
  return ratio > 1 ? `${ratio.toFixed(1)}× faster in parallel` : `${(1 / ratio).toFixed(1)}× slower in parallel`;
}

function agreementOf({ answers, parsed }, streamed, object) {
  if (!object && streamed.reason === "length") return "The model ran out of tokens before it had written the JSON.";
  if (!object) return "The written reply is not JSON, so there is nothing to compare.";
  const differing = answers.map(({ name }) => name).filter((name) => object[name] !== parsed[name]);
  if (!differing.length) return "The two agree on every field.";
  return `They disagree on ${differing.length} of ${counted(answers.length, "field")}: ${differing.join(", ")}.`;
}

async function run(compares, signal) {
  clearResults();
  const [{ schema }, kind] = [readSchema(fields.schema.value), fields.rival.value];
  const body = { model: fields.model.value, input: fields.input.value, schema };
  slipsIn(schema).forEach(note);
  fill(verdict, "Scoring the answers…");
  const scored = await timed(() => call("v1/decisions", { body, signal }));
  const { answers, parsed, usage } = scored;
  showFigures($("#scored"), scored, usage.input_tokens_details.cached_tokens);
  fill(cards, answers.map((answer) => answerCard(answer, parsed)));
  if (!compares) return;

  fill(verdict, "Writing the JSON…");
  const request = rivalRequest(body, kind, await call("v1/decisions/fields", { body: { schema }, signal }));
  const onDelta = (delta) => following(written, () => written.append(delta.content ?? ""));
  const streamed = await timed(() => streamChat(request, { signal, onDelta }));
  const object = objectIn(written.textContent);
  showFigures($("#written"), streamed, streamed.usage.prompt_tokens_details?.cached_tokens, flawOf(streamed, object, answers));
  fill(cards, answers.map((answer) => answerCard(answer, parsed, object)));
  fill(verdict, el("strong", {}, speedOf(scored, streamed, object)), el("span", {}, agreementOf(scored, streamed, object)));
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#decision-form button");
  running = controller;
  $("#compare").disabled = $("#decide").disabled = Boolean(controller);
  $("#stop-deciding").disabled = !controller;
  if (hadFocus) $(controller ? "#stop-deciding" : "#compare").focus({ preventScroll: true });
}

keepFields(form);
form.onsubmit = async (event) => {
  event.preventDefault();
  setRunning(new AbortController());
  await attempt(errors, () => run(event.submitter?.value !== "alone", running.signal));
  if (!$("strong", verdict)) fill(verdict);
  setRunning(null);
};
onPresetChange(() => {
  running?.abort();
  clearResults();
});
fields.schema.addEventListener("input", () => say(errors));
$("#stop-deciding").onclick = () => running?.abort();
