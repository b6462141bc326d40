// Models and adapters, with each one's queue and cache as they are now.

import { call } from "./api.js";
import { $, attempt, badge, bar, count, el, figures, hint, joined, numbersOf, openForm, whileBusy } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const HISTORY = 60;
const TONES = { ready: "good", failed: "bad", restarting: "bad", crashing: "bad" };

// Cards are changed in place, so that a refresh takes the focus from no button.
const cards = new Map();
let models = [];

const size = (bytes) => (bytes < 1e9 ? `${Math.round(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);

export async function showModels() {
  const reply = await call("admin/models");
  models = reply.data;
  const budget = reply.memory_budget ? ` of ${size(reply.memory_budget)}` : "";
  $("#memory").textContent = `${size(reply.memory_bytes)}${budget} in use`;
  for (const model of models) {
    if (!cards.has(model.id)) cards.set(model.id, new Card(model.id));
    cards.get(model.id).update(model);
  }
}

function act(button, path, body) {
  return whileBusy(button, () =>
    attempt($("#admin-error"), async () => {
      await call(path, { method: "POST", body });
      await showModels();
    }),
  );
}

class Card {
  constructor(id) {
    this.loads = [];
    this.state = el("span");
    this.button = el("button", { className: "small end" });
    this.button.onclick = () => act(this.button, `admin/models/${encodeURIComponent(id)}/${this.action}`);
    this.body = el("div", { className: "fields" });
    this.adapters = el("ul", { className: "list" });
    const heading = el("div", { className: "row" }, el("h3", {}, id), this.state, this.button);
    $("#model-cards").append(el("article", { className: "card fields", ariaLabel: id }, heading, this.body, this.adapters));
  }

  update(model) {
    this.action = ["unloaded", "failed", "loading"].includes(model.state) ? "load" : "unload";
    this.button.textContent = this.action === "load" ? "Load" : "Unload";
    this.state.replaceChildren(badge(model.state, TONES[model.state]));
    this.loads = [...this.loads, model.active_requests + model.queued_requests].slice(-HISTORY);
    const engine = model.backend && `${model.backend} on ${model.device}`;
    const now = {
      Active: count(model.active_requests),
      Queued: count(model.queued_requests),
      Memory: size(model.memory_bytes),
      Context: model.context ? count(model.context) : "–",
    };
    this.body.replaceChildren(
      hint(joined(model.source, model.quantization, engine)),
      ...(model.error ? [el("p", { className: "error" }, model.error)] : []),
      el("dl", { className: "figures" }, figures(now)),
      el("div", {}, history(this.loads), hint("Requests in flight, lately")),
      ...(model.cache ? [cacheMeter(model.cache)] : []),
    );
    if (this.listed !== JSON.stringify(model.adapters)) {
      this.listed = JSON.stringify(model.adapters);
      this.adapters.replaceChildren(...model.adapters.map(adapterRow));
      this.adapters.hidden = !model.adapters.length;
    }
  }
}

function history(loads) {
  const [chart, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  const most = Math.max(1, ...loads);
  const points = loads.map((load, at) => `${HISTORY - loads.length + at},${34 - (32 * load) / most}`);
  line.setAttribute("points", points.join(" "));
  const attributes = { class: "history", viewBox: `0 0 ${HISTORY - 1} 36`, preserveAspectRatio: "none", "aria-hidden": true };
  for (const [name, value] of Object.entries(attributes)) chart.setAttribute(name, value);
  chart.append(line);
  return chart;
}

function cacheMeter({ capacity_tokens: capacity, running_tokens: running, parked_tokens: parked }) {
  return el(
    "div",
    {},
    bar([running / capacity, ""], [parked / capacity, "faint"]),
    hint(`Cache: ${count(running)} tokens running and ${count(parked)} kept, of ${count(capacity)}`),
  );
}

function adapterRow({ name, path, scale }) {
  const button = el("button", { className: "small", ariaLabel: `Unload ${name}` }, "Unload");
  button.onclick = async () => {
    await act(button, "v1/unload_lora_adapter", { lora_name: name });
    if (!button.isConnected) $("#new-adapter").focus();
  };
  return el("li", {}, el("div", {}, name, badge("adapter"), hint(joined(path, `scale ${scale}`))), button);
}

$("#new-adapter").onclick = () => {
  const fields = openForm($("#adapter-dialog"), async (given) => {
    const names = ["lora_name", "lora_path", "model"].map((name) => [name, given[name].value]);
    await call("v1/load_lora_adapter", { body: { ...Object.fromEntries(names), ...numbersOf(given) } });
    await showModels();
  });
  const bases = models.filter((model) => model.task !== "embed");
  fields.model.replaceChildren(...bases.map(({ id }) => el("option", { value: id }, id)));
};
