// Who the key is, and which models it may use.

import { call } from "./api.js";

export const session = { models: [], own: null };

export async function loadSession(signal) {
  const [{ data }, own] = await Promise.all(["v1/models", "v1/usage"].map((path) => call(path, { signal })));
  Object.assign(session, { models: data.filter((model) => !model.alias_of), own });
  document.body.classList.toggle("admin", own.is_admin);
}

export const needsKey = () => session.own?.key.id !== "anonymous";
export const modelNamed = (id) => session.models.find((model) => model.id === id);
export const can = (model, capability) => Boolean(model?.capabilities.includes(capability));
export const isUpstream = (model) => model?.backend === "openai";
export const idsOf = (models) => models.map(({ id }) => id);

// Nothing is known of a model that is yet to be downloaded, so those come last.
export function chatModels() {
  return [...session.models.filter((model) => can(model, "chat")), ...session.models.filter((model) => !model.task)];
}
