// What this key has used and has left. An admin also sees everyone's usage.

import { call, refreshNow } from "../shared/api.js";
import { $, bar, el, fill, hint, redraw, table } from "../shared/dom.js";
import { needsKey, session } from "../shared/session.js";
import { count, moment } from "../shared/words.js";
import { showCharts } from "./charts.js";

export const SECONDS = 15;

const PERIODS = { day: "Today", month: "This month", total: "In all" };
const COUNTS = { requests: "Requests", prompt_tokens: "Input", cached_tokens: "Cached", completion_tokens: "Output" };
const AUDIO_COUNTS = { audio_seconds: "Seconds heard", characters: "Characters spoken" };
const BUDGETS = { total: "tokens of the budget", day: "tokens for today", month: "tokens for this month" };

export async function refresh(signal, isNew) {
  const { key, usage, remaining, is_admin: isAdmin } = isNew ? session.own : await call("v1/usage", { signal });
  fill($("#own-title"), needsKey() ? `Used by your key, ${key.name}` : "Used with no key");
  redraw($("#own-usage"), usage, totals);
  redraw($("#own-limits"), [key, remaining], limits);
  if (isAdmin) await showCharts(signal);
}

function totals(usage) {
  const counts = [...Object.entries(COUNTS), ...Object.entries(AUDIO_COUNTS).filter(([field]) => usage.total[field])];
  const rows = Object.entries(PERIODS).map(([period, name]) => [name, ...counts.map(([field]) => count(usage[period][field]))]);
  return [
    table("Your usage", ["Period", ...counts.map(([, name]) => name)], rows),
    hint("Input and output are in tokens. Days and months are those of UTC."),
  ];
}

function limits([key, remaining]) {
  const units = { budget: BUDGETS[key.budget_period], rpm: "requests this minute", tpm: "tokens this minute", concurrency: "requests at once" };
  const meters = Object.entries(units)
    .filter(([name]) => key[name])
    .map(([name, unit]) => {
      const left = el("strong", { className: remaining[name] ? "" : "bad" }, count(remaining[name]));
      return el("div", { className: "limit" }, el("p", {}, left, ` of ${count(key[name])} ${unit}`), bar([remaining[name] / key[name], ""]));
    });
  return [
    meters.length ? meters : el("p", {}, "There is no limit."),
    remaining.budget_resets_at && hint(`The budget renews on ${moment(remaining.budget_resets_at)}.`),
    key.expires_at && hint(`The key expires on ${moment(key.expires_at)}.`),
    key.models && hint(`It may use ${key.models.join(", ")}.`),
  ];
}

$("#period").onchange = refreshNow;
