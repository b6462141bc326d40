// The list of presets. Its last entry is whatever the user has typed, which no preset overwrites.

import { call } from "../shared/api.js";
import { $, el, fill, redraw } from "../shared/dom.js";
import { load, save } from "../shared/saved.js";

const select = $("#preset");
const { input, schema } = $("#decision-form").elements;
let presets = [];
let own = load("own-decision");

export async function loadPresets(signal) {
  const { data, skipped } = await call("v1/decisions/presets", { signal });
  presets = data.map((preset) => ({ ...preset, schema: fieldPerLine(preset.schema) }));
  fill($("#skipped"), skipped.map((each) => el("li", {}, `Skipped ${each.file}: ${each.reason}.`)));
  if (!input.value && !schema.value) use(presets[0]);
  showChoice();
}

export function onPresetChange(listener) {
  select.onchange = () => {
    use(presets[select.selectedIndex] ?? own);
    listener();
  };
}

function use(preset) {
  input.value = preset.input;
  schema.value = preset.schema;
}

function showChoice() {
  // A text area has only one kind of line end.
  const isShown = (preset) => preset.input.replace(/\r\n?/g, "\n") === input.value && preset.schema === schema.value;
  const at = presets.findIndex(isShown);
  if (at < 0) save("own-decision", (own = { input: input.value, schema: schema.value }));
  const names = [...presets.map(({ name }) => name), ...(own ? ["Your own"] : [])];
  redraw(select, names, () => names.map((name) => el("option", {}, name)));
  select.selectedIndex = at < 0 ? presets.length : at;
}

function fieldPerLine(value, indent = "") {
  const isOpened = indent.length < 4 && value?.constructor === Object;
  if (!isOpened) return JSON.stringify(value);
  const inner = `${indent}  `;
  const lines = Object.entries(value).map(([k, v]) => `${inner}${JSON.stringify(k)}: ${fieldPerLine(v, inner)}`);
  return `{\n${lines.join(",\n")}\n${indent}}`;
}

input.oninput = schema.oninput = showChoice;
