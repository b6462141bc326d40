// The chat request that a decision is compared with. It is made from the fields as the server read them,
// so that both sides get the same questions with the same descriptions.

import { can, modelNamed } from "../shared/session.js";

// For a code fence or a sentence around the JSON.
const SPARE_TOKENS = 64;

export function rivalRequest({ model, input }, kind, asked) {
  const request = { model, messages: [{ role: "user", content: input }], temperature: 0 };
  if (kind === "constrained") request.response_format = { type: "json_schema", json_schema: { name: "reply", schema: schemaFor(asked) } };
  else request.messages.unshift(...instructionsFor(asked));
  // A decision does not think either.
  if (can(modelNamed(model), "thinking")) request.reasoning_effort = "none";
  return { ...request, max_completion_tokens: longestReply(asked) + SPARE_TOKENS };
}

function schemaFor({ description, fields }) {
  const described = (text, schema) => (text ? { description: text, ...schema } : schema);
  const choices = (options) =>
    options.some((option) => option.description)
      ? { anyOf: options.map((option) => described(option.description, { const: option.value })) }
      : { enum: options.map(({ value }) => value) };
  return described(description, {
    type: "object",
    properties: Object.fromEntries(fields.map((field) => [field.name, described(field.description, choices(field.options))])),
    required: fields.map(({ name }) => name),
    additionalProperties: false,
  });
}

// Shown a schema, a small model copies it out, which would flatter the comparison.
function instructionsFor({ description, fields }) {
  const lines = fields.map(({ name, description: question, options }) => {
    const values = options.map((option) => JSON.stringify(option.value) + (option.description && `: ${option.description}`));
    return `- ${name}: ${question} (${values.join(", ")})`;
  });
  const task = "Reply with only a JSON object that has all these keys, for the user's text.";
  const example = Object.fromEntries(fields.map(({ name, options }) => [name, options.at(-1).value]));
  return [
    { role: "system", content: [description, task, ...lines].filter(Boolean).join("\n") },
    { role: "user", content: "Hello." },
    { role: "assistant", content: JSON.stringify(example, null, 1) },
  ];
}

// In bytes. No token has less than one, so only a model that rambles reaches this many tokens.
function longestReply({ fields }) {
  const bytes = (value) => new Blob([JSON.stringify(value)]).size;
  const sizes = fields.map(({ name, options }) => bytes(name) + Math.max(...options.map(({ value }) => bytes(value))));
  return sizes.reduce((sum, size) => sum + size + "    : ,\n".length, 0);
}
