// The form beside the chat, and the options of a request that it makes.

import { $, el, fill, say } from "../shared/dom.js";
import { attempt, numbersOf, offer } from "../shared/forms.js";
import { keepFields } from "../shared/saved.js";
import { isObject, parseJSON, readSchema, slipsIn } from "../shared/schemas.js";
import { can, chatModels, idsOf, isUpstream, modelNamed } from "../shared/session.js";
import { count, joined } from "../shared/words.js";

const EXAMPLE = {
  name: "get_weather",
  description: "Look up the weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

export const form = $("#chat-settings");
const fields = form.elements;

export const chosenModel = () => modelNamed(fields.model.value);

export function showSettings() {
  offer(fields.model, idsOf(chatModels()));
  const model = chosenModel();
  const facts = model && [
    model.parent && `An adapter of ${model.parent}`,
    isUpstream(model) && "Run by another server",
    model.context && `${count(model.context)} tokens of context`,
    can(model, "vision") && "takes images",
  ];
  say($("#model-facts"), fields.model.value ? joined(...(facts ?? [])) : "This key has no model that can chat.");
  fields.reasoning_effort.closest("label").hidden = !can(model, "thinking");
}

export function readOptions() {
  const options = { model: fields.model.value, system: fields.system.value, ...numbersOf(fields) };
  if (fields.reasoning_effort.value && can(chosenModel(), "thinking")) options.reasoning_effort = fields.reasoning_effort.value;
  if (fields.schema.value.trim()) options.response_format = { type: "json_schema", json_schema: readSchema(fields.schema.value) };
  const tools = readTools();
  if (tools.length) options.tools = tools.map((each) => ({ type: "function", function: each }));
  if (tools.length && fields.tool_choice.value !== "auto") options.tool_choice = fields.tool_choice.value;
  return options;
}

// What a reply to these options has to say for itself, before the server has added its own.
export function notesOn({ model, response_format: format }) {
  const isPassedOn = format && isUpstream(modelNamed(model));
  return [...schemaSlips(), ...toolSlips(), ...(isPassedOn ? ["Another server runs this model, and does not say what it enforces."] : [])];
}

// One or a list, bare or as OpenAI's or Anthropic's APIs take them.
function readTools() {
  const given = fields.tools.value.trim() ? parseJSON(fields.tools.value, "The list of tools") : [];
  return [given?.tools ?? given].flat().map((tool) => {
    const bare = tool?.function ?? tool;
    if (!isObject(bare) || !bare.name) throw new Error("Each tool must be an object with a “name”.");
    const { name, description, parameters, input_schema: alike, strict } = bare;
    return { name, description, parameters: parameters ?? alike, strict };
  });
}

const schemaSlips = () => (fields.schema.value.trim() ? slipsIn(readSchema(fields.schema.value).schema) : []);
const toolSlips = () => slipsIn({ allOf: readTools().map(({ parameters }) => parameters) });

function check(field, box, findSlips) {
  const list = (texts) => fill(box, texts.map((text) => el("li", {}, text)));
  field.closest("details").classList.toggle("used", Boolean(field.value.trim()));
  try {
    list(findSlips());
  } catch (error) {
    list([error.message]);
  }
}

function checkBoth() {
  check(fields.schema, $("#schema-slips"), schemaSlips);
  check(fields.tools, $("#tool-slips"), toolSlips);
}

keepFields(form);
checkBoth();
fields.schema.oninput = fields.tools.oninput = checkBoth;
form.onsubmit = (event) => event.preventDefault();
$("#example-tool").onclick = () =>
  attempt($("#chat-error"), () => {
    fields.tools.value = JSON.stringify([...readTools().filter(({ name }) => name !== EXAMPLE.name), EXAMPLE], null, 1);
    checkBoth();
  });
