// Shows a decision's answers, and checks written JSON against them.

import { bar, el, hint } from "../shared/dom.js";

const SHOWN_AT_FIRST = 4;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function optionsOf(answer) {
  if (answer.type !== "predicate") {
    return answer.probabilities.map((each) => (each.is_json ? { ...each, value: JSON.parse(each.value) } : each));
  }
  return [
    { value: true, probability: answer.probability },
    { value: false, probability: 1 - answer.probability },
  ];
}

// `written` is the other side's object, if there is one.
export function answerCard(answer, parsed, written) {
  const options = optionsOf(answer).toSorted((a, b) => b.probability - a.probability);
  const rows = options.map(({ value, probability, is_estimate: isEstimate }, rank) =>
    el(
      "div",
      { className: rank ? "option" : "option best" },
      el("span", {}, String(value)),
      bar([probability, rank ? "faint" : ""]),
      el("span", {}, isEstimate && "≈", percent(probability)),
    ),
  );
  const rest = rows.splice(SHOWN_AT_FIRST);
  return el(
    "div",
    { className: "answer" },
    el("h3", {}, answer.name),
    rows,
    rest.length > 0 && el("details", {}, el("summary", {}, `${rest.length} more`), rest),
    hint(`${percent(answer.allowed_probability)} fell on allowed answers`),
    written && written[answer.name] !== parsed[answer.name] && disagreement(written, answer.name),
  );
}

function disagreement(written, name) {
  const said = Object.hasOwn(written, name) ? `says ${JSON.stringify(written[name])}` : "leaves it out";
  return el("p", { className: "bad" }, `The JSON ${said}`);
}

// Models like to put their JSON in a code fence or a sentence, which is not held against them.
export function objectIn(text) {
  try {
    return JSON.parse(text.slice(text.indexOf("{"), text.lastIndexOf("}") + 1));
  } catch {
    return null;
  }
}

// The fields that are missing, or hold what is not allowed.
export function invalidFields(object, answers) {
  return answers.filter((answer) => !optionsOf(answer).some(({ value }) => value === object[answer.name]));
}
