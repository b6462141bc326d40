// The models. An admin sees their live state and changes them; any other key sees what it may use.

import { call } from "../shared/api.js";
import { $, button, el, fill, hint, listIn, redraw } from "../shared/dom.js";
import { loadSession, session } from "../shared/session.js";
import { joined, size } from "../shared/words.js";
import { showAdditions, startAdding } from "./adding.js";
import { Card } from "./card.js";
import { loadAdapter, remove } from "./changes.js";

export const SECONDS = 2;
// The disk changes seldom, and costs more to ask about.
const POLLS_PER_DISK = 10;

const showCards = listIn($("#model-cards"), ({ id }) => new Card(id));
let [models, disk, polls] = [[], null, 0];

export async function refresh(signal, isNew) {
  const isDue = isNew || ++polls % POLLS_PER_DISK === 0;
  if (session.own.is_admin) return showAll(signal, isDue);
  if (isDue && !isNew) await loadSession(signal);
  showAdditions([]);
  showUnserved({});
  showCards(session.models);
}

async function showAll(signal, isDue) {
  const reply = await call("admin/models", { signal });
  models = reply.data;
  if (isDue || models.some(({ id }) => !Object.hasOwn(disk.models, id))) disk = await call("admin/disk", { signal });
  const used = (bytes, budget, what) => `${size(bytes)}${budget ? ` of ${size(budget)}` : ""} of ${what} in use`;
  const machine = joined(
    used(reply.memory_bytes - reply.gpu_bytes, reply.memory_budget, "memory"),
    reply.gpu_bytes && used(reply.gpu_bytes, reply.gpu_memory_budget, "GPU memory"),
    `${size(disk.free_bytes)} free on the disk`,
  );
  fill($("#machine"), machine);
  showAdditions(reply.adding);
  showUnserved(reply.not_served);
  showCards(models.map((model) => ({ ...model, files: disk.models[model.id] })));
}

function showUnserved(reasons) {
  const item = ([id, reason]) =>
    el(
      "li",
      {},
      el("div", {}, el("strong", {}, id), hint(`It was added, but is not served: ${reason}`)),
      button("Remove", () => remove({ id }), { ariaLabel: `Remove ${id}` }),
    );
  redraw($("#not-served"), reasons, () => Object.entries(reasons).map(item));
}

$("#new-model").onclick = () => startAdding();
$("#new-adapter").onclick = () => loadAdapter(models);
