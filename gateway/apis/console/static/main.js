// The frame around the pages: navigation, the theme, the key and the list of models.

import * as admin from "./admin.js";
import { call, events, key } from "./api.js";
import * as decisions from "./decisions.js";
import { $, attempt, el, openForm } from "./dom.js";
import "./playground.js";

const PAGES = new Map([["playground", null], ["decisions", decisions], ["admin", admin]]);
const THEME = "hearthgate-theme";

async function show() {
  const name = PAGES.has(location.hash.slice(1)) ? location.hash.slice(1) : "playground";
  for (const link of document.querySelectorAll("nav a")) {
    const isCurrent = link.hash === `#${name}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    $(`#page-${link.hash.slice(1)}`).hidden = !isCurrent;
    if (isCurrent) document.title = `${link.textContent} · Hearthgate`;
  }
  await attempt($("#page-error"), async () => {
    await listModels();
    await PAGES.get(name)?.enter();
  });
}

async function listModels() {
  const { data } = await call("v1/models");
  const ids = data.filter((model) => !model.alias_of && model.task !== "embed").map((m) => m.id);
  for (const select of document.querySelectorAll("select.models")) {
    const chosen = select.value;
    select.replaceChildren(...ids.map((id) => el("option", { value: id, selected: id === chosen }, id)));
  }
}

function askForKey() {
  const dialog = $("#key-dialog");
  if (dialog.open) return;
  openForm(dialog, async (fields) => {
    const secret = fields.key.value.trim();
    if (secret) await call("v1/models", { secret });
    const before = key.get();
    key.set(secret);
    // A new load leaves nothing of the last key's on the page.
    if (before && before !== secret) location.reload();
    else show();
  });
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("#theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

function toggleTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, theme);
  setTheme(theme);
}

async function copy(button) {
  const text = $("pre", button.closest("dialog"));
  getSelection().selectAllChildren(text);
  // Only a secure page has the clipboard, and a server on a local network is often not one.
  if (navigator.clipboard) await navigator.clipboard.writeText(text.textContent);
  else document.execCommand("copy");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () =>
  setTheme(localStorage.getItem(THEME) ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.onchange();
$("#theme").onclick = toggleTheme;
$("#change-key").onclick = askForKey;
for (const button of document.querySelectorAll("dialog .close")) {
  button.onclick = () => button.closest("dialog").close();
}
for (const button of document.querySelectorAll("dialog .copy")) button.onclick = () => copy(button);
events.addEventListener("refused", askForKey);
addEventListener("hashchange", show);
show();
