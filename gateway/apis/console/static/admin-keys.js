// Lists, creates and revokes keys.

import { call, key } from "./api.js";
import { $, attempt, badge, count, el, hint, joined, numbersOf, openForm } from "./dom.js";

const PERIODS = { total: "in all", day: "a day", month: "a month" };
let listed = null;

export async function showKeys() {
  const { data } = await call("admin/keys");
  const signature = JSON.stringify([data, data.map(statusOf)]);
  // An unchanged list is left alone, and so is the focus in it.
  if (signature !== listed) $("#keys").replaceChildren(...data.toReversed().map(keyRow));
  listed = signature;
}

function statusOf({ revoked_at: revoked, expires_at: expires }) {
  if (revoked !== null) return "revoked";
  return expires !== null && expires * 1000 <= Date.now() ? "expired" : "active";
}

function keyRow(each) {
  const status = statusOf(each);
  const terms = joined(
    `${each.hint}…`,
    each.models?.join(", ") ?? "all models",
    each.rpm && `${count(each.rpm)} requests a minute`,
    each.tpm && `${count(each.tpm)} tokens a minute`,
    each.concurrency && `${count(each.concurrency)} at once`,
    each.budget && `${count(each.budget)} tokens ${PERIODS[each.budget_period]}`,
    each.expires_at && `until ${new Date(each.expires_at * 1000).toLocaleString()}`,
  );
  const badges = [badge(status, status === "active" ? "good" : ""), each.admin && badge("admin")];
  const button = { className: "small", ariaLabel: `Revoke ${each.name}`, onclick: () => revoke(each) };
  return el(
    "li",
    {},
    el("div", {}, el("strong", {}, each.name), badges, hint(terms)),
    status !== "revoked" && el("button", button, "Revoke"),
  );
}

function revoke({ id, name }) {
  $("#revoke-title").textContent = `Revoke ${name}?`;
  openForm($("#revoke-dialog"), async () => {
    await call(`admin/keys/${encodeURIComponent(id)}`, { method: "DELETE" });
    // The button that had the focus is about to go.
    attempt($("#admin-error"), showKeys).then(() => $("#new-key").focus());
  });
}

async function create() {
  const isOpen = await call("v1/models", { secret: "" }).then(() => true, () => false);
  const dialog = $("#new-key-dialog");
  const fields = openForm(dialog, async (given) => {
    const created = await call("admin/keys", { body: termsOf(given) });
    if (isOpen) key.set(created.key);
    dialog.close();
    $("#secret-dialog pre").textContent = created.key;
    $("#secret-dialog").showModal();
    attempt($("#admin-error"), showKeys);
  });
  $(".notice", dialog).hidden = !isOpen;
  fields.admin.checked = fields.admin.disabled = isOpen;
}

function termsOf(fields) {
  const models = fields.models.value.split(",").map((name) => name.trim()).filter(Boolean);
  return {
    name: fields.name.value,
    admin: fields.admin.checked,
    models: models.length ? models : null,
    budget_period: fields.budget_period.value,
    expires_at: fields.expires.value ? Math.floor(new Date(fields.expires.value) / 1000) : null,
    ...numbersOf(fields),
  };
}

$("#new-key").onclick = () => attempt($("#admin-error"), create);
$("#secret-dialog").onclose = () => $("#secret-dialog pre").replaceChildren();
