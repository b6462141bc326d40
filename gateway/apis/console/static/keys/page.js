// Lists, creates, edits and revokes keys.

import { call, key, refreshNow } from "../shared/api.js";
import { $, badge, button, el, fill, hint, notices, redraw, row } from "../shared/dom.js";
import { confirm } from "../shared/forms.js";
import { needsKey, session } from "../shared/session.js";
import { count, joined, moment } from "../shared/words.js";
import { editTerms } from "./terms.js";

export const SECONDS = 15;

const PERIODS = { total: "in all", day: "a day", month: "a month" };
const LOCKOUT = "Only the command “hearthgate keys create NAME --admin”, on the server, could then make another.";

let listed = { data: [] };
// Each model's and adapter's names, its id first.
let served = [];

export async function refresh(signal) {
  const [keys, models] = await Promise.all(["admin/keys", "admin/models"].map((path) => call(path, { signal })));
  listed = keys;
  served = models.data.flatMap(({ id, aliases, adapters }) => [[id, ...aliases], ...adapters.map(({ name }) => [name])]);
  const newestFirst = keys.data.toReversed().sort((a, b) => Boolean(a.revoked_at) - Boolean(b.revoked_at));
  const focused = $("#key-list :focus")?.ariaLabel;
  redraw($("#key-list"), [newestFirst, newestFirst.map(statusOf), served, session.own.key.id], () => newestFirst.map(keyRow));
  if (focused) focusOn(focused);
}

function focusOn(label) {
  ([...$("#key-list").querySelectorAll("button")].find((each) => each.ariaLabel === label) ?? $("#new-key")).focus();
}

// A dialog gives the focus back to its button, but a refresh may have replaced that meanwhile.
function dialogButton(verb, ariaLabel, open) {
  const refocus = () => opener.isConnected || focusOn(ariaLabel);
  const press = () => {
    open();
    $("dialog[open]").addEventListener("close", refocus, { once: true });
  };
  const opener = button(verb, press, { ariaLabel });
  return opener;
}

const pathOf = ({ id }) => `admin/keys/${encodeURIComponent(id)}`;
const isOwn = ({ id }) => id === session.own.key.id;
const isAdmin = (each) => each.admin && statusOf(each) === "active";
const isLastAdmin = (each) => isAdmin(each) && !listed.has_server_key && listed.data.filter(isAdmin).length === 1;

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
    each.expires_at && `until ${moment(each.expires_at)}`,
  );
  const badges = [badge(status, status === "active" ? "state good" : "state"), each.admin && badge("admin"), isOwn(each) && badge("yours")];
  const unknown = status === "revoked" ? [] : (each.models ?? []).filter((name) => !served.flat().includes(name));
  const warning = unknown.length > 0 && el("p", { className: "hint bad" }, `No model is named ${unknown.map((name) => `“${name}”`).join(" or ")}.`);
  const action = (verb, work) => status !== "revoked" && dialogButton(verb, `${verb} ${each.name}`, () => work(each));
  const about = el("div", {}, row(el("strong", {}, each.name), badges), hint(terms), warning);
  return el("li", { className: status }, about, action("Edit", edit), action("Revoke", revoke));
}

function revoke(each) {
  const warnings = [
    isLastAdmin(each) && `This is the last admin key. ${LOCKOUT}`,
    isOwn(each) && "The console is using this key, and will ask for another.",
  ];
  const body = [hint("It stops working at once, and for good. Its usage stays in the ledger."), notices(warnings.filter(Boolean))];
  confirm(`Revoke ${each.name}?`, "Revoke", body, async () => {
    await call(pathOf(each), { method: "DELETE" });
    refreshNow();
  });
}

function edit(each) {
  const warn = ({ admin, expires_at: expiry }) => {
    if (isLastAdmin(each) && (!admin || expiry)) return `This is the last admin key, and ${admin ? "it would expire" : "it would no longer be one"}. ${LOCKOUT}`;
    return isOwn(each) && !admin && "The console is using this key, and would lose its admin pages.";
  };
  const save = async (changes) => {
    await call(pathOf(each), { method: "PATCH", body: changes });
    refreshNow();
  };
  editTerms({ title: `Edit ${each.name}`, verb: "Save", given: each, served, warn, save });
}

function create() {
  const isFirst = !needsKey();
  const first = "From the first key on, every request needs one. So this is an admin key, and the console will use it.";
  const warn = ({ expires_at: expiry }) => isFirst && (expiry ? `${first} It would expire. ${LOCKOUT}` : first);
  const save = async (changes) => {
    const created = await call("admin/keys", { body: { admin: isFirst, ...changes } });
    if (isFirst) key.set(created.key);
    $("#terms-dialog").close();
    fill($("#secret-dialog pre"), created.key);
    $("#secret-dialog").showModal();
    refreshNow();
  };
  editTerms({ title: "Create a key", verb: "Create", given: { admin: isFirst }, served, warn, save }).admin.disabled = isFirst;
}

$("#new-key").onclick = create;
$("#secret-dialog").onclose = () => fill($("#secret-dialog pre"));
