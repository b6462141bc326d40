// A chat request as code. The key stays out of it.

const baseURL = () => new URL("v1", location.href).href;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl(request) {
  return [
    `curl ${shellQuoted(`${baseURL()}/chat/completions`)}`,
    '-H "Authorization: Bearer ${OPENAI_API_KEY:-any}"',
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(JSON.stringify(request, null, 2))}`,
  ].join(" \\\n  ");
}

export function python(request) {
  const options = Object.entries(request).map(([name, value]) => `    ${name}=${literal(value, "    ")},`);
  return [
    "import os",
    "",
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseURL())}, api_key=os.getenv("OPENAI_API_KEY", "any"))`,
    "reply = client.chat.completions.create(",
    ...options,
    ")",
    "print(reply.choices[0].message.content)",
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
