// A conversation as plain data. Both what is shown and what is sent are made from it.

export const question = (text, images) => ({ id: newId(), role: "user", text, images });

// `options` are those of its request, with the system prompt in place of the messages.
export const emptyReply = (options) => ({
  id: newId(),
  role: "assistant",
  options,
  text: "",
  thought: "",
  calls: [],
  notes: [],
  // One of running, done, stopped, failed and reloaded.
  state: "running",
});

const newId = () => Math.random().toString(36).slice(2);

export const hasContent = (reply) => Boolean(reply.text || reply.thought || reply.calls.length);

export function addDelta(reply, delta) {
  reply.text += delta.content ?? "";
  reply.thought += delta.reasoning_content ?? delta.reasoning ?? "";
  for (const { index = 0, id, function: called } of delta.tool_calls ?? []) {
    if (reply.calls.every((call) => call.index !== index)) reply.calls.push({ index, id: id ?? newId(), name: "", arguments: "", result: "" });
    const call = reply.calls.find((each) => each.index === index);
    call.name += called?.name ?? "";
    call.arguments += called?.arguments ?? "";
  }
}

// One that was cut short cannot be sent back, and is marked so.
export function isWhole(call) {
  try {
    return Boolean(JSON.parse(call.arguments));
  } catch {
    return false;
  }
}

export function requestFor({ system, ...options }, turns) {
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns.flatMap(messagesOf)];
  // Otherwise it could never answer with the results.
  if (messages.at(-1)?.role === "tool") delete options.tool_choice;
  return { model: options.model, messages, ...options };
}

function messagesOf(turn) {
  if (turn.role === "user") return [{ role: "user", content: contentOf(turn) }];
  const calls = turn.calls.filter(isWhole);
  if (!hasContent({ ...turn, calls })) return [];
  const message = { role: "assistant", content: turn.text };
  if (turn.thought) message.reasoning_content = turn.thought;
  if (calls.length) {
    message.tool_calls = calls.map(({ id, name, arguments: given }) => ({ id, type: "function", function: { name, arguments: given } }));
  }
  return [message, ...calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }))];
}

function contentOf({ text, images }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
}
