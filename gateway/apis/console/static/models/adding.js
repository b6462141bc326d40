// Adds a model, and shows how far each addition has come, whoever began it.

import { eventsOf, refreshNow, send } from "../shared/api.js";
import { $, badge, button, el, fill, hint, listIn, row } from "../shared/dom.js";
import { numbersOf, openForm } from "../shared/forms.js";
import { isObject, parseJSON } from "../shared/schemas.js";
import { joined, size } from "../shared/words.js";

// For each addition that this tab began: what cancels it.
const ours = new Map();

export const showAdditions = listIn($("#additions"), ({ id }) => {
  const [state, detail] = [el("span"), hint()];
  const meter = el("progress", { ariaLabel: `Progress of ${id}` });
  const cancel = button("Cancel", () => ours.get(id)?.abort(), { className: "small end", ariaLabel: `Cancel adding ${id}` });
  const update = ({ status, file, completed, total }) => {
    fill(state, badge(status, "state"));
    fill(detail, joined(file, status === "downloading" && total && `${size(completed)} of ${size(total)}`));
    if (total) meter.value = completed / total;
    else meter.removeAttribute("value");
    cancel.hidden = !ours.has(id);
  };
  const heading = row(el("h2", {}, id), state, cancel);
  return { element: el("article", { className: "card fields", ariaLabel: `Adding ${id}` }, heading, meter, detail), update };
});

// `typed` fills the form in, for another try.
export function startAdding(typed = {}) {
  const dialog = $("#model-dialog");
  const fields = openForm(dialog, async (given) => {
    const controller = new AbortController();
    const response = await send("admin/models", { body: bodyOf(given), signal: controller.signal });
    follow(response, controller, Object.fromEntries(new FormData($("form", dialog))));
  });
  for (const [name, value] of Object.entries(typed)) fields[name].value = value;
}

function bodyOf(fields) {
  const more = fields.more.value.trim() ? parseJSON(fields.more.value, "“More settings”") : {};
  if (!isObject(more)) throw new Error("“More settings” must be a JSON object.");
  // The address of a repository's page is what people have at hand.
  const source = fields.source.value.trim().replace(/^(https?:\/\/)?(huggingface|hf)\.co\/([^/]+\/[^/?#]+)(\/tree\/main)?\/?$/, "$3");
  return { ...more, ...numbersOf(fields), source, id: fields.alias.value.trim() || undefined, stream: true };
}

async function follow(response, controller, typed) {
  const news = fill($("#models-news"));
  let id = null;
  try {
    for await (const progress of eventsOf(response)) {
      if (id === null) refreshNow();
      ours.set((id = progress.id), controller);
    }
    fill(news, `Added ${id}.`);
  } catch (error) {
    const outcome = error.name === "AbortError" ? `${id} was not added. Its complete files are kept for another try.` : error.message;
    fill(news, outcome, " ", button("Edit and try again", () => startAdding(typed)));
  } finally {
    ours.delete(id);
    refreshNow();
  }
}

// The server abandons an addition when its caller hangs up.
addEventListener("beforeunload", (event) => ours.size && event.preventDefault());
