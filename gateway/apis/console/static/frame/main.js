// The frame around the pages. Each page exports `refresh`, and `SECONDS` if that is to be repeated.

import * as connect from "../connect/page.js";
import * as decisions from "../decisions/page.js";
import * as keys from "../keys/page.js";
import * as models from "../models/page.js";
import * as playground from "../playground/page.js";
import * as requests from "../requests/page.js";
import { call, events, key } from "../shared/api.js";
import { $, $$ } from "../shared/dom.js";
import { copy, openForm } from "../shared/forms.js";
import { forgetAll } from "../shared/saved.js";
import * as usage from "../usage/page.js";
import "./theme.js";
import { watch } from "./watch.js";

const PAGES = { playground, decisions, connect, models, requests, usage, keys };

function show() {
  const asked = location.hash === "#admin" ? "models" : location.hash.slice(1);
  const name = Object.hasOwn(PAGES, asked) ? asked : "playground";
  for (const dialog of $$(`section:not(#page-${name}) dialog[open]`)) dialog.close();
  for (const link of $$("nav a")) {
    const isCurrent = link.hash === `#${name}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    $(`#page-${link.hash.slice(1)}`).hidden = !isCurrent;
    if (isCurrent) document.title = `${link.textContent} · Hearthgate`;
  }
  watch($(`#page-${name}`), PAGES[name]);
}

function askForKey() {
  const dialog = $("#key-dialog");
  if (dialog.open) return;
  openForm(dialog, async (fields) => {
    const secret = fields.key.value.trim();
    await call("v1/models", { secret });
    key.set(secret);
    // What the last key could see is hidden until this one has been shown it too.
    for (const section of $$("section")) delete section.dataset.state;
    show();
  });
}

$("#change-key").onclick = askForKey;
$("#forget").onclick = () => {
  forgetAll();
  location.reload();
};
for (const button of $$("dialog .close")) button.onclick = () => button.closest("dialog").close();
for (const button of $$(".copy")) button.onclick = () => copy(button, $("pre", button.closest(".fields")));
events.addEventListener("refused", askForKey);
events.addEventListener("changed", show);
addEventListener("hashchange", show);
document.addEventListener("visibilitychange", () => document.hidden || show());
show();
