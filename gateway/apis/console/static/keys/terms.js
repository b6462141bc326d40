// The form for what a key may do.

import { $, $$, el, fill } from "../shared/dom.js";
import { openForm } from "../shared/forms.js";

const LIMITS = ["rpm", "tpm", "budget", "concurrency"];

const dialog = $("#terms-dialog");

// `save` gets only what the user has changed. `warn` gets all the terms, and may give a warning.
export function editTerms({ title, verb, given, served, warn, save }) {
  const fields = openForm(dialog, () => {
    const terms = termsOf(fields);
    if (terms.models?.length === 0) throw new Error("Choose at least one model, or all.");
    const changes = Object.entries(terms).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name]));
    return save(Object.fromEntries(changes));
  });
  fill($("h2", dialog), title);
  fill($(".primary", dialog), verb);
  for (const name of ["name", ...LIMITS]) fields[name].value = given[name] ?? "";
  fields.budget_period.value = given.budget_period ?? "total";
  fields.expires.value = given.expires_at ? localTime(new Date(1000 * given.expires_at)) : "";
  Object.assign(fields.admin, { checked: given.admin, disabled: false });
  fields.all.checked = !given.models;
  fill($("#key-models"), modelChoices(served, given.models ?? []));
  const before = termsOf(fields);
  dialog.oninput = () => fill($("#terms-warning"), warn(termsOf(fields)));
  dialog.oninput();
  return fields;
}

// A key keeps the name by which it has a model, and any name that is not served just now.
function modelChoices(served, allowed) {
  const choice = (value, label) =>
    el("label", { className: "check" }, el("input", { type: "checkbox", value, checked: allowed.includes(value) }), label);
  return [
    served.map((names) => choice(names.find((name) => allowed.includes(name)) ?? names[0], names.join(", also "))),
    allowed.filter((name) => !served.flat().includes(name)).map((name) => choice(name, `${name} (not served)`)),
  ];
}

function termsOf(fields) {
  return {
    name: fields.name.value,
    admin: fields.admin.checked,
    models: fields.all.checked ? null : $$("#key-models :checked").map(({ value }) => value),
    budget_period: fields.budget_period.value,
    expires_at: fields.expires.value ? Math.floor(new Date(fields.expires.value) / 1000) : null,
    ...Object.fromEntries(LIMITS.map((name) => [name, fields[name].value ? fields[name].valueAsNumber : null])),
  };
}

function localTime(date) {
  return new Date(date - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 16);
}
