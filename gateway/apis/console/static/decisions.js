// The decisions page. The two sides run one after the other, so neither slows the other.

import { answerCard, invalidFields, objectIn, optionsOf } from "./answers.js";
import { call, schemaFormat, streamChat } from "./api.js";
import { $, attempt, count, counted, el, figures, following, parseSchema } from "./dom.js";

// Enough for any field, and an end to a model that rambles.
const TOKENS_PER_FIELD = 40;

const form = $("#decision-form");
const fields = form.elements;
const verdict = $("#verdict");
const written = $("#written pre");
const cards = $("#scored .answers");
let presets = [];
let running = null;

export async function enter() {
  const { data, skipped } = await call("v1/decisions/presets");
  const chosen = presets[fields.preset.selectedIndex]?.name;
  presets = data;
  fields.preset.replaceChildren(...data.map(({ name }) => el("option", { selected: name === chosen }, name)));
  $("#skipped").replaceChildren(...skipped.map((each) => el("li", {}, `Skipped ${each.file}: ${each.reason}.`)));
  $("#skipped").hidden = !skipped.length;
  if (!fields.input.value && !fields.schema.value) usePreset();
}

function clearResults() {
  for (const box of [verdict, written, cards, ...document.querySelectorAll("#page-decisions .figures")]) {
    box.replaceChildren();
  }
}

function usePreset() {
  running?.abort();
  clearResults();
  const preset = presets[fields.preset.selectedIndex];
  fields.input.value = preset.input;
  fields.schema.value = fieldPerLine(preset.schema);
}

function fieldPerLine(value, indent = "") {
  const isOpened = indent.length < 4 && value?.constructor === Object;
  if (!isOpened) return JSON.stringify(value);
  const inner = `${indent}  `;
  const lines = Object.entries(value).map(([k, v]) => `${inner}${JSON.stringify(k)}: ${fieldPerLine(v, inner)}`);
  return `{\n${lines.join(",\n")}\n${indent}}`;
}

async function timed(work) {
  const began = performance.now();
  const result = await work();
  return { ...result, seconds: (performance.now() - began) / 1000 };
}

// The fields as the server read them, so that both sides answer the same questions.
function fieldsOf(schema, answers) {
  return answers.map((answer) => [
    answer.name,
    { enum: optionsOf(answer).map(({ value }) => value), description: schema.properties?.[answer.name]?.description },
  ]);
}

// Shown a schema, a small model copies it out, which would flatter the comparison.
function instructionsFor(asked, purpose) {
  const lines = asked.map(([name, field]) => {
    const values = field.enum.map((value) => JSON.stringify(value));
    return `- ${name}: ${field.description ?? ""} (${values.join(", ")})`;
  });
  const task = "Reply with only a JSON object that has all these keys, for the user's text.";
  const example = Object.fromEntries(asked.map(([name, field]) => [name, field.enum.at(-1)]));
  return [
    { role: "system", content: [purpose ?? [], task, lines].flat().join("\n") },
    { role: "user", content: "Hello." },
    { role: "assistant", content: JSON.stringify(example, null, 1) },
  ];
}

function write({ model, input, schema }, rival, answers) {
  const request = { model, messages: [{ role: "user", content: input }], temperature: 0 };
  const asked = fieldsOf(schema, answers);
  if (rival === "constrained") {
    request.response_format = schemaFormat({
      type: "object",
      description: schema.description,
      properties: Object.fromEntries(asked),
      required: asked.map(([name]) => name),
      additionalProperties: false,
    });
  } else {
    request.messages.unshift(...instructionsFor(asked, schema.description));
  }
  request.max_completion_tokens = TOKENS_PER_FIELD * (answers.length + 1);
  return streamChat(request, running.signal, (delta) =>
    following(written, () => written.append(delta.content ?? "")),
  );
}

function showFigures(pane, result, cached, object, answers) {
  const invalid = object ? invalidFields(object, answers).length : null;
  const validity = invalid === null ? "Not JSON" : invalid ? `No: ${counted(invalid, "field")}` : "Yes";
  $(".figures", pane).replaceChildren(
    ...figures({
      Time: `${result.seconds.toFixed(2)} s`,
      Passes: count(result.timings.forward_passes),
      "Cached tokens": count(cached),
      Valid: el("span", { className: invalid === 0 ? "good" : "bad" }, validity),
    }),
  );
}

function showVerdict(scored, streamed, object) {
  const ratio = streamed.seconds / scored.seconds;
  const speed = ratio >= 1 ? `${ratio.toFixed(1)}× faster` : `${(1 / ratio).toFixed(1)}× slower`;
  const names = scored.answers.map((answer) => answer.name);
  const differing = names.filter((name) => object?.[name] !== scored.parsed[name]);
  let agreement = "The two agree on every field.";
  if (!object) agreement = "The written reply is not JSON, so there is nothing to compare.";
  else if (differing.length) {
    agreement = `They disagree on ${differing.length} of ${counted(names.length, "field")}: ${differing.join(", ")}.`;
  }
  verdict.replaceChildren(el("strong", {}, `${speed} in parallel`), el("span", {}, agreement));
}

async function run(compares) {
  const body = { model: fields.model.value, input: fields.input.value, schema: parseSchema(fields.schema.value) };
  const rival = fields.rival.value;
  clearResults();
  verdict.textContent = "Scoring the answers…";
  const scored = await timed(() => call("v1/decisions", { body, signal: running.signal }));
  const { answers, parsed, usage } = scored;
  showFigures($("#scored"), scored, usage.input_tokens_details.cached_tokens, parsed, answers);
  cards.replaceChildren(...answers.map((answer) => answerCard(answer, parsed)));
  if (!compares) return;

  verdict.textContent = "Writing the JSON…";
  const streamed = await timed(() => write(body, rival, answers));
  const object = objectIn(written.textContent);
  showFigures($("#written"), streamed, streamed.usage.prompt_tokens_details.cached_tokens, object, answers);
  cards.replaceChildren(...answers.map((answer) => answerCard(answer, parsed, object)));
  showVerdict(scored, streamed, object);
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#decision-form button");
  running = controller;
  $("#compare").disabled = $("#decide").disabled = Boolean(controller);
  $("#stop-deciding").disabled = !controller;
  if (hadFocus) $(controller ? "#stop-deciding" : "#compare").focus({ preventScroll: true });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  setRunning(new AbortController());
  verdict.replaceChildren();
  await attempt($("#decision-error"), () => run(event.submitter?.value !== "alone"));
  if (!$("strong", verdict)) verdict.replaceChildren();
  setRunning(null);
};
fields.preset.onchange = usePreset;
$("#stop-deciding").onclick = () => running?.abort();
