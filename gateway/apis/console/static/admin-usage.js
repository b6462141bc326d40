// Charts of tokens over time, by key and by model.

import { call } from "./api.js";
import { $, attempt, count, el, hint } from "./dom.js";

const SECONDS = { "1h": 3600, "1d": 86400 };
// Smaller users than these share the last colour.
const COLOURS = 5;

export async function showUsage() {
  const [width, limit] = $("#period").value.split(" ");
  const start = (Math.floor(Date.now() / 1000 / SECONDS[width]) - limit + 1) * SECONDS[width];
  const query = `start_time=${start}&bucket_width=${width}&limit=${limit}&group_by=api_key_id&group_by=model`;
  const pages = await Promise.all(
    ["completions", "embeddings"].map((kind) => call(`v1/organization/usage/${kind}?${query}`)),
  );
  const buckets = pages[0].data.map((bucket, at) => ({
    label: labelFor(bucket.start_time, width),
    results: [...bucket.results, ...(pages[1].data[at]?.results ?? [])],
  }));
  $("#by-key").replaceChildren(...chart(buckets, "Key", (row) => row.api_key_name ?? row.api_key_id));
  $("#by-model").replaceChildren(...chart(buckets, "Model", (row) => row.model));
}

function labelFor(seconds, width) {
  const parts = width === "1h" ? { hour: "2-digit", minute: "2-digit", hourCycle: "h23" } : { day: "numeric", month: "short" };
  return new Date(seconds * 1000).toLocaleString("en", { ...parts, timeZone: "UTC" });
}

// The largest first.
function totals(results, nameOf) {
  const sum = (rows, field) => rows.reduce((total, row) => total + (row[field] ?? 0), 0);
  return [...Map.groupBy(results, nameOf)]
    .map(([name, rows]) => {
      const [input, output] = [sum(rows, "input_tokens"), sum(rows, "output_tokens")];
      return { name, input, output, tokens: input + output, requests: sum(rows, "num_model_requests") };
    })
    .sort((a, b) => b.tokens - a.tokens);
}

function chart(buckets, noun, nameOf) {
  const series = totals(buckets.flatMap((bucket) => bucket.results), nameOf);
  if (!series.length) return [hint("Nothing was used in this period.")];
  const ranks = new Map(series.map(({ name }, rank) => [name, rank]));
  const colour = (name) => `series-${Math.min(ranks.get(name), COLOURS)}`;
  const stacks = buckets.map((bucket) => totals(bucket.results, nameOf).sort((a, b) => ranks.get(a.name) - ranks.get(b.name)));
  const most = Math.max(1, ...stacks.map((stack) => stack.reduce((sum, each) => sum + each.tokens, 0)));
  const columns = stacks.map((stack, at) =>
    el("div", {}, stack.map(({ name, tokens }) => {
      const part = el("div", { className: colour(name), title: `${buckets[at].label}, ${name}: ${count(tokens)} tokens` });
      part.style.height = `${(100 * tokens) / most}%`;
      return part;
    })),
  );
  return [
    hint(`${count(most)} tokens`),
    el("div", { className: "chart", role: "img", ariaLabel: "Tokens over time. The table gives the totals." }, columns),
    el("div", { className: "axis" }, hint(buckets[0].label), hint(`${buckets.at(-1).label} UTC`)),
    table(series, noun, colour),
  ];
}

function table(series, noun, colour) {
  const rows = series.map(({ name, requests, input, output }) =>
    el(
      "tr",
      {},
      el("td", {}, el("span", { className: `swatch ${colour(name)}` }), name),
      [requests, input, output].map((number) => el("td", {}, count(number))),
    ),
  );
  const headings = [noun, "Requests", "Input", "Output"].map((text) => el("th", { scope: "col" }, text));
  return el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, rows));
}

$("#period").onchange = () => attempt($("#admin-error"), showUsage);
