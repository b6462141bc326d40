// Charts of tokens over time, by key and by model.

import { call } from "../shared/api.js";
import { $, el, hint, redraw, table } from "../shared/dom.js";
import { count } from "../shared/words.js";

const SECONDS = { "1h": 3600, "1d": 86400 };
// Smaller users than these share the last colour.
const COLOURS = 5;
const KINDS = ["completions", "embeddings", "audio_transcriptions", "audio_speeches"];
const COLUMNS = { num_model_requests: "Requests", input_tokens: "Input", output_tokens: "Output" };
const AUDIO_COLUMNS = { seconds: "Seconds heard", characters: "Characters spoken" };

export async function showCharts(signal) {
  const [width, limit] = $("#period").value.split(" ");
  const start = (Math.floor(Date.now() / 1000 / SECONDS[width]) - limit + 1) * SECONDS[width];
  const query = `start_time=${start}&bucket_width=${width}&limit=${limit}&group_by=api_key_id&group_by=model`;
  const paths = ["admin/keys", ...KINDS.map((kind) => `v1/organization/usage/${kind}?${query}`)];
  const [keys, ...pages] = await Promise.all(paths.map((path) => call(path, { signal })));
  const buckets = pages[0].data.map((bucket, at) => ({
    label: labelFor(bucket.start_time, width),
    results: pages.flatMap((page) => page.data[at]?.results ?? []),
  }));
  redraw($("#by-key"), [buckets, keys], () => chart(buckets, "Key", "api_key_id", keyNamer(keys.data)));
  redraw($("#by-model"), buckets, () => chart(buckets, "Model", "model", (row) => row.model));
}

function labelFor(seconds, width) {
  const parts = width === "1h" ? { hour: "2-digit", minute: "2-digit", hourCycle: "h23" } : { day: "numeric", month: "short" };
  return new Date(seconds * 1000).toLocaleString("en", { ...parts, timeZone: "UTC" });
}

const sum = (rows, field) => rows.reduce((total, row) => total + (row[field] ?? 0), 0);

// The largest first.
function totals(results, field, nameOf) {
  return [...Map.groupBy(results, (row) => row[field])]
    .map(([id, rows]) => ({ id, rows, name: nameOf(rows[0]), tokens: sum(rows, "input_tokens") + sum(rows, "output_tokens") }))
    .sort((a, b) => b.tokens - a.tokens);
}

function chart(buckets, noun, field, nameOf) {
  const results = buckets.flatMap((bucket) => bucket.results);
  const series = totals(results, field, nameOf);
  if (!series.length) return [hint("Nothing was used in this period.")];
  const ranks = new Map(series.map(({ id }, rank) => [id, rank]));
  const colour = (id) => `series-${Math.min(ranks.get(id), COLOURS)}`;
  const stacks = buckets.map((bucket) => totals(bucket.results, field, nameOf).sort((a, b) => ranks.get(a.id) - ranks.get(b.id)));
  const most = Math.max(1, ...stacks.map((stack) => stack.reduce((sum, each) => sum + each.tokens, 0)));
  const columns = stacks.map((stack, at) =>
    el("div", {}, stack.map(({ id, name, tokens }) => {
      const part = el("div", { className: colour(id), title: `${buckets[at].label}, ${name}: ${count(tokens)} tokens` });
      part.style.height = `${(100 * tokens) / most}%`;
      return part;
    })),
  );
  const counts = [...Object.entries(COLUMNS), ...Object.entries(AUDIO_COLUMNS).filter(([each]) => sum(results, each))];
  const lines = series.map(({ id, name, rows }) => [
    [el("span", { className: `swatch ${colour(id)}` }), name],
    ...counts.map(([each]) => count(sum(rows, each))),
  ]);
  return [
    hint(`${count(most)} tokens`),
    el("div", { className: "chart", role: "img", ariaLabel: "Tokens over time. The table gives the totals." }, columns),
    el("div", { className: "axis" }, hint(buckets[0].label), hint(`${buckets.at(-1).label} UTC`)),
    table(`Tokens by ${noun.toLowerCase()}`, [noun, ...counts.map(([, heading]) => heading)], lines),
  ];
}

// A revoked key's name may have been given to a new one.
function keyNamer(keys) {
  const ends = new Map(keys.filter((key) => key.revoked_at).map((key) => [key.id, ` (revoked, ${key.hint}…)`]));
  return (row) => (row.api_key_name ?? row.api_key_id) + (ends.get(row.api_key_id) ?? "");
}
