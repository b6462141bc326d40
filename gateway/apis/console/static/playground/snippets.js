// A chat request as code. The key stays out of it.

import { serverURL } from "../shared/api.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The body is not an argument, since one with an image would be too long for that.
export function curl(request, needsKey) {
  const words = [
    `curl ${shellQuoted(`${serverURL}/v1/chat/completions`)}`,
    needsKey && '-H "Authorization: Bearer ${HEARTHGATE_API_KEY:?set it to your key}"',
    "-H 'Content-Type: application/json'",
    `-d @- <<'JSON'\n${JSON.stringify(request, null, 2)}\nJSON`,
  ];
  return words.filter(Boolean).join(" \\\n  ");
}

export function python(request, needsKey) {
  const given = Object.entries(JSON.parse(JSON.stringify(request)));
  return [
    ...(needsKey ? ["# First set HEARTHGATE_API_KEY to your key.", "import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(`${serverURL}/v1`)}, api_key=${needsKey ? 'os.environ["HEARTHGATE_API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...given.map(([name, value]) => `    ${name}=${literal(value, "    ")},`),
    ")",
    `print(reply.choices[0].message${request.tools ? "" : ".content"})`,
  ].join("\n");
}

// JSON's strings and numbers are Python's too.
function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  const [open, close, items] = Array.isArray(value)
    ? ["[", "]", value.map((item) => literal(item, inner))]
    : ["{", "}", Object.entries(value).map(([k, v]) => `${literal(k)}: ${literal(v, inner)}`)];
  const line = items.join(", ");
  if (line.length < 70 && !line.includes("\n")) return open + line + close;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
