// What a model is, how it was fitted and what it takes, in words. What is unknown is left out.

import { isUpstream } from "../shared/session.js";
import { count, joined, size } from "../shared/words.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function factsOf(model) {
  const settings = Object.entries(model.settings ?? {}).map(([name, value]) => `${name} = ${brief(value)}`);
  return {
    Architecture: joined(model.architecture, model.parameters && `${compact.format(model.parameters)} parameters`),
    Weights: model.bytes && size(model.bytes),
    Context: model.context && `${count(model.context)} tokens`,
    Dimensions: model.dimensions && count(model.dimensions),
    Voices: model.voices?.join(", "),
    "Tool call format": model.tool_format,
    "Thinking format": model.thinking,
    "How it was fitted": "plan" in model && !isUpstream(model) && (model.plan?.reasons.join(". ") ?? unplanned(model)),
    "On the disk": model.files && !isUpstream(model) && onDisk(model.files),
    "Other names": model.aliases?.join(", "),
    Replicas: model.replicas?.join(", "),
    Settings: joined(...settings),
    "Comes from": "is_added" in model && (model.is_added ? "An addition" : "The server’s settings. To remove it, take it out there and reload."),
  };
}

const unplanned = ({ state }) => (state === "ready" ? "Its backend makes no plan." : "It is fitted when it loads.");

function onDisk({ downloaded_bytes: downloaded, converted_bytes: converted }) {
  const sizes = joined(downloaded && `${size(downloaded)} downloaded`, converted && `${size(converted)} converted`);
  return sizes || "Nothing that this server downloaded or converted.";
}

// A chat template is thousands of characters.
function brief(value) {
  const text = JSON.stringify(value);
  return text.length > 80 ? `${text.slice(0, 80)}…` : text;
}
