// The latest requests, each with where its time went and what the cache did.

import { call } from "../shared/api.js";
import { $, bar, el, fill, listIn, terms } from "../shared/dom.js";
import { cacheStory, legend, phaseBar, phaseFigures } from "../shared/timings.js";
import { count, counted, duration, joined } from "../shared/words.js";

export const SECONDS = 2;

const filter = $("#request-filter");
const showRows = listIn($("#request-list"), (request) => ({ element: rowFor(request) }));
let requests = [];

export async function refresh(signal) {
  requests = (await call("admin/requests", { signal })).data;
  show();
}

function show() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const textOf = (each) => [each.id, each.key_name, each.model, each.route, each.outcome, each.error, each.timings?.cache.miss].join(" ");
  showRows(requests.filter((each) => words.every((word) => textOf(each).toLowerCase().includes(word))));
}

function rowFor(request) {
  const { timings, total_ms: total } = request;
  const miss = timings?.cache.miss === "new" ? null : timings?.cache.miss;
  const summary = el(
    "summary",
    {},
    el("span", {}, new Date(1000 * request.ended_at).toLocaleTimeString()),
    el("span", {}, el("strong", {}, request.model ?? request.route), ` · ${request.key_name}`),
    el("span", {}, workOf(request) || request.error?.replaceAll("_", " ")),
    request.outcome === "ok" ? el("span", {}, miss && `cache ${miss}`) : el("span", { className: request.outcome === "failed" ? "bad" : "" }, request.outcome),
    timings || request.load_ms >= 1 ? phaseBar(timings ?? request, total) : bar(),
    el("strong", {}, duration(total)),
  );
  return el("details", { className: "request" }, summary, el("div", { className: "fields" }, detailsOf(request)));
}

function workOf({ prompt_tokens: prompt, cached_tokens: cached, completion_tokens: written, ...request }) {
  const amounts = joined(
    prompt && `${count(prompt)} in${cached ? ` (${count(cached)} cached)` : ""}`,
    written && `${count(written)} out`,
    request.audio_seconds && `${count(request.audio_seconds)} s heard`,
    request.characters && `${counted(request.characters, "character")} spoken`,
  );
  return amounts && request.is_estimated ? `about ${amounts}` : amounts;
}

function detailsOf(request) {
  const { timings, prompt_tokens: prompt } = request;
  const hasCache = timings && (timings.cache.source || timings.cache.miss);
  const facts = {
    Cache: hasCache && cacheStory(timings.cache, request.cached_tokens, prompt),
    Time: !timings && (workOf(request) ? "Another server did the work, so only the whole is known." : "No model counted any work for it."),
    Speed: timings?.tokens_per_second && `${timings.tokens_per_second.toFixed(1)} tokens/s`,
    Route: request.route,
    Status: joined(String(request.status), request.error),
    Id: el("code", {}, request.id),
  };
  return [timings && phaseFigures(timings), el("dl", { className: "facts" }, terms(facts))];
}

fill($("#phases"), legend());
filter.oninput = show;
