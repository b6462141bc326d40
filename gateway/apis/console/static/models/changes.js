// Loading, unloading and removing models and adapters.

import { call, refreshNow } from "../shared/api.js";
import { $, el, fill, hint } from "../shared/dom.js";
import { attempt, confirm, numbersOf, openForm, whileBusy } from "../shared/forms.js";
import { isUpstream } from "../shared/session.js";
import { size } from "../shared/words.js";

const pathOf = (id) => `admin/models/${encodeURIComponent(id)}`;

function act(button, path, body) {
  return whileBusy(button, () => attempt($("#models-error"), () => call(path, { method: "POST", body }).finally(refreshNow)));
}

export const setLoaded = (button, id, isWanted) => act(button, `${pathOf(id)}/${isWanted ? "load" : "unload"}`);

export async function unloadAdapter(button, name) {
  await act(button, "v1/unload_lora_adapter", { lora_name: name });
  $("#new-adapter").focus();
}

export function loadAdapter(models) {
  const fields = openForm($("#adapter-dialog"), async (given) => {
    const names = ["lora_name", "lora_path", "model"].map((name) => [name, given[name].value]);
    await call("v1/load_lora_adapter", { body: { ...Object.fromEntries(names), ...numbersOf(given) } });
    refreshNow();
  });
  const bases = models.filter((model) => (model.task ?? "generate") === "generate" && !isUpstream(model));
  fill(fields.model, bases.map(({ id }) => el("option", { value: id }, id)));
}

export function remove({ id, files, adapters = [] }) {
  const stored = files && files.downloaded_bytes + files.converted_bytes;
  const frees = el("input", { type: "checkbox" });
  const body = [
    hint("New requests for it are refused at once. Those that are running finish first."),
    adapters.length > 0 && hint(`Its adapters go with it: ${adapters.map(({ name }) => name).join(", ")}.`),
    stored > 0 && el("label", { className: "check" }, frees, `Delete its files too, up to ${size(stored)}`),
  ];
  confirm(`Remove ${id}?`, "Remove", body, async () => {
    const { freed_bytes: freed } = await call(`${pathOf(id)}?files=${frees.checked}`, { method: "DELETE" });
    const outcome = freed ? `That freed ${size(freed)}.` : frees.checked ? "Its files stay, since another model uses them." : "";
    fill($("#models-news"), `Removed ${id}. ${outcome}`);
    $("#confirm-dialog").close();
    $("#new-model").focus();
    refreshNow();
  });
}
