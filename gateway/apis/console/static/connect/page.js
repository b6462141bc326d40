// Ready settings for each client. The server writes them, with the code behind `hearthgate launch`.

import { call, refreshNow, serverURL } from "../shared/api.js";
import { $, el, fill, redraw, say, terms } from "../shared/dom.js";
import { offer } from "../shared/forms.js";
import { chatModels, idsOf, modelNamed, needsKey, session } from "../shared/session.js";

const KINDS = { sdk: "SDKs", agent: "Coding agents" };

const model = $("#connect-form").elements.model;
let chosen = null;

export async function refresh(signal) {
  offer(model, idsOf([...new Set([...chatModels(), ...session.models])]));
  showAddresses();
  const query = new URLSearchParams({ model: model.value, url: serverURL });
  const { data } = modelNamed(model.value) ? await call(`v1/connect?${query}`, { signal }) : { data: [] };
  $("#setup").hidden = !data.length;
  const setup = data.find(({ title }) => title === chosen) ?? data[0];
  redraw($("#clients"), data, () => [...Map.groupBy(data, ({ kind }) => kind)].map(([kind, setups]) => choices(kind, setups, setup)));
  if (setup) show(setup);
}

function showAddresses() {
  const addresses = {
    "OpenAI’s base URL": el("code", {}, `${serverURL}/v1`),
    "Anthropic’s, Ollama’s": el("code", {}, serverURL),
    "API key": needsKey() ? "Your own. No code here holds it." : "None is needed. If a client asks for one, any will do.",
  };
  fill($("#addresses"), terms(addresses));
}

function choices(kind, setups, current) {
  const radio = (setup) => el("input", { type: "radio", name: "client", checked: setup === current, onchange: () => show(setup) });
  return el("fieldset", {}, el("legend", {}, KINDS[kind]), setups.map((setup) => el("label", {}, radio(setup), setup.title)));
}

function show({ title, install, code, warning }) {
  chosen = title;
  fill($("#setup h2"), title);
  fill(
    $("#setup-steps"),
    install && ["Install it with ", el("code", {}, install), ". "],
    needsKey() && ["Supply your key with ", el("code", {}, "export HEARTHGATE_API_KEY=your-key"), "."],
  );
  say($("#setup-warning"), warning ?? "");
  fill($("#setup pre"), code);
}

model.onchange = refreshNow;
