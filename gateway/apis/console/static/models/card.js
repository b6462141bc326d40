// One model. Its parts are redrawn apart, so that a refresh takes the focus from no button.

import { badge, bar, button, el, fill, hint, redraw, row, terms } from "../shared/dom.js";
import { isUpstream } from "../shared/session.js";
import { count, joined, size } from "../shared/words.js";
import { remove, setLoaded, unloadAdapter } from "./changes.js";
import { factsOf } from "./facts.js";

const SVG = "http://www.w3.org/2000/svg";
const HISTORY = 60;
const TONES = { ready: "good", failed: "bad", restarting: "bad", crashing: "bad" };

export class Card {
  constructor(id) {
    this.loads = [];
    this.state = el("span");
    this.toggle = button("", (pressed) => setLoaded(pressed, id, this.isOut));
    this.remove = button("Remove", () => remove(this.model), { ariaLabel: `Remove ${id}` });
    [this.about, this.now] = [0, 1].map(() => el("div", { className: "fields" }));
    this.adapters = el("ul", { className: "list" });
    this.facts = el("dl", { className: "facts" });
    const heading = row(el("h2", {}, id), this.state, el("span", { className: "row end" }, this.toggle, this.remove));
    const details = el("details", {}, el("summary", {}, "Details"), this.facts);
    this.element = el("article", { className: "card fields", ariaLabel: id }, heading, this.about, this.now, this.adapters, details);
  }

  // An ordinary key's list has only the fields of /v1/models.
  update(model) {
    const [isManaged, isOurs] = ["adapters" in model, !isUpstream(model)];
    this.model = model;
    this.isOut = ["unloaded", "failed", "loading"].includes(model.state);
    fill(this.toggle, this.isOut ? "Load" : "Unload").hidden = !(isManaged && isOurs);
    this.remove.hidden = !model.is_added;
    // Whether an upstream is up is known only when it is called.
    fill(this.state, isOurs ? badge(model.state, `state ${TONES[model.state] ?? ""}`) : badge("upstream"));
    const engine = isOurs && model.backend && (model.device ? `${model.backend} on ${model.device}` : model.backend);
    const origin = joined(model.source, model.parent && `An adapter of ${model.parent}`, isOurs && model.quantization, engine);
    redraw(this.about, [origin, model.capabilities, model.error], about);
    fill(this.now, isManaged && this.drawNow(model));
    redraw(this.adapters, model.adapters ?? [], (adapters) => adapters.map(adapterRow));
    redraw(this.facts, factsOf(model), (facts) => terms(facts));
  }

  drawNow(model) {
    this.loads = [...this.loads, model.active_requests + model.queued_requests].slice(-HISTORY);
    const stored = model.files && model.files.downloaded_bytes + model.files.converted_bytes;
    const figures = {
      Active: count(model.active_requests),
      Queued: count(model.queued_requests),
      Memory: model.memory_bytes && size(model.memory_bytes),
      Disk: stored && size(stored),
      Context: model.context && count(model.context),
    };
    return [
      el("dl", { className: "figures" }, terms(figures)),
      this.loads.some(Boolean) && el("div", { className: "meters" }, history(this.loads), hint("Requests in flight, lately")),
      model.cache && cacheMeter(model.cache),
    ];
  }
}

function about([origin, capabilities, error]) {
  return [
    hint(origin),
    el("div", { className: "row abilities" }, capabilities.map((each) => el("span", { className: "chip" }, each))),
    error && el("p", { className: "error" }, error),
  ];
}

function history(loads) {
  const [chart, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  const most = Math.max(...loads);
  const points = loads.map((load, at) => `${HISTORY - loads.length + at},${34 - (32 * load) / most}`);
  line.setAttribute("points", points.join(" "));
  const attributes = { class: "history", viewBox: `0 0 ${HISTORY - 1} 36`, preserveAspectRatio: "none", "aria-hidden": true };
  for (const [name, value] of Object.entries(attributes)) chart.setAttribute(name, value);
  return fill(chart, line);
}

function cacheMeter({ capacity_tokens: capacity, running_tokens: running, parked_tokens: parked }) {
  return el(
    "div",
    { className: "meters" },
    bar([running / capacity, ""], [parked / capacity, "faint"]),
    hint(`Cache: ${count(running)} tokens running and ${count(parked)} kept, of ${count(capacity)}`),
  );
}

function adapterRow({ name, path, scale }) {
  return el(
    "li",
    {},
    el("div", {}, row(name, badge("adapter")), hint(joined(path, `scale ${scale}`))),
    button("Unload", (pressed) => unloadAdapter(pressed, name), { ariaLabel: `Unload ${name}` }),
  );
}
