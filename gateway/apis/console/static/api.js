// Calls the server's documented routes. Paths are relative, so a proxy may add a prefix.

const STORED = "hearthgate-key";

export const key = {
  get: () => sessionStorage.getItem(STORED) ?? "",
  set: (secret) => sessionStorage.setItem(STORED, secret),
};

// Says "refused" when the key is missing or no longer good.
export const events = new EventTarget();

async function send(path, { body, method = body ? "POST" : "GET", signal, secret } = {}) {
  const token = secret ?? key.get();
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(
    (error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    },
  );
  if (response.ok) return response;
  if (response.status === 401 && secret === undefined && token === key.get()) {
    events.dispatchEvent(new Event("refused"));
  }
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(path, options) {
  const response = await send(path, options);
  const isJSON = response.headers.get("Content-Type")?.includes("json");
  return isJSON ? response.json() : response.text();
}

// Hands each delta to `onDelta`, and returns the reply's usage, timings and finish reason.
export async function streamChat(request, signal, onDelta) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await send("v1/chat/completions", { body, signal });
  const ending = {};
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") return ending;
    if (!line.startsWith("data: ")) continue;
    const { error, choices, usage, timings } = JSON.parse(line.slice("data: ".length));
    if (error) throw new Error(error.message);
    if (usage) Object.assign(ending, { usage, timings });
    for (const choice of choices) {
      ending.reason ??= choice.finish_reason;
      onDelta(choice.delta);
    }
  }
  throw new Error("The reply was cut off.");
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

export function schemaFormat(schema) {
  return { type: "json_schema", json_schema: { name: "reply", schema } };
}
