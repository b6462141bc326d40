// The admin page: its three parts, and keeping them fresh.

import { showKeys } from "./admin-keys.js";
import { showModels } from "./admin-models.js";
import { showUsage } from "./admin-usage.js";
import { $, say } from "./dom.js";

const POLL_MILLISECONDS = 1500;
const POLLS_PER_REPORT = 10;
let polling = null;

export async function enter() {
  const own = (polling = Symbol());
  const errors = $("#admin-error");
  say(errors);
  let failed = false;
  for (let polls = 0; polling === own && !$("#page-admin").hidden; polls++) {
    try {
      if (!document.hidden || !polls) await refresh(polls % POLLS_PER_REPORT === 0);
      if (failed) say(errors);
      failed = false;
    } catch (error) {
      failed = true;
      say(errors, error.message);
      if ([401, 403].includes(error.status)) {
        $("#admin-body").hidden = true;
        return;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

async function refresh(withReports) {
  await showModels();
  $("#admin-body").hidden = false;
  if (withReports) await Promise.all([showKeys(), showUsage()]);
}
