// Words for a reply's `timings`: where its time went, and why the cache hit or missed.

import { bar, el, terms } from "./dom.js";
import { count, duration } from "./words.js";

const PHASES = [
  ["Load", "load_ms", "series-3"],
  ["Prepare", "prepare_ms", "series-5"],
  ["Queue", "queue_ms", "series-4"],
  ["Prompt", "prompt_ms", "series-1"],
  ["Writing", "generation_ms", "series-0"],
];
const SOURCES = { live: "the live cache", memory: "the cache in memory", disk: "the cache on disk" };

export const legend = () => PHASES.map(([name, , colour]) => el("span", {}, swatch(colour), name));
export const phaseBar = (timings, whole) => bar(...PHASES.map(([, field, colour]) => [(timings[field] ?? 0) / whole, colour]));

const swatch = (colour) => el("span", { className: `swatch ${colour}` });

export function phaseFigures(timings) {
  const values = PHASES.map(([name, field, colour]) => [name, [swatch(colour), duration(timings[field] ?? 0)]]);
  return el("dl", { className: "figures" }, terms(Object.fromEntries(values)));
}

export function cacheStory({ source, miss, parted_at: parting }, cached, prompt) {
  const hit = source ? `${count(cached)} of ${count(prompt)} prompt tokens came from ${SOURCES[source]}.` : "Nothing was cached.";
  const reasons = {
    new: `This key had not sent ${source ? "the others" : "this prompt"} before.`,
    parted: "Put what changes at the end of the prompt.",
    evicted: "This key had sent more of it before, but the cache no longer held that. A larger cache would help.",
  };
  const parted = parting && `It differs from an earlier prompt ${placeOf(parting)}.`;
  return [hit, parted, reasons[miss]].filter(Boolean).join(" ");
}

// The server counts from 0, and people from 1.
function placeOf({ token, tool, message, role, character, image }) {
  if (tool !== undefined) return `in tool ${tool + 1}`;
  if (message === undefined) return `at token ${count(token + 1)}`;
  const place = `in message ${message + 1} (${role})`;
  if (image !== undefined) return `${place}, at image ${image + 1}`;
  return character === undefined ? place : `${place}, at character ${count(character + 1)}`;
}
