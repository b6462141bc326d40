// Calls the server's documented routes. Paths are relative, so a proxy may add a prefix.

const STORED = "hearthgate-key";

export const key = {
  get: () => sessionStorage.getItem(STORED) ?? "",
  set: (secret) => sessionStorage.setItem(STORED, secret),
};

// Says "refused" when the key is missing or no longer good, and "changed" when a page is out of date.
export const events = new EventTarget();
export const refreshNow = () => events.dispatchEvent(new Event("changed"));

// Without /v1.
export const serverURL = new URL(".", location.href).href.slice(0, -1);

// A browser's own words for a failed connection say nothing.
const failingWith = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

export async function send(path, { body, method = body ? "POST" : "GET", signal, secret } = {}) {
  const token = secret ?? key.get();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method, headers, signal, body }).catch(failingWith("The server cannot be reached."));
  if (response.ok) return response;
  if (response.status === 401 && secret === undefined && token === key.get()) {
    events.dispatchEvent(new Event("refused"));
  }
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(path, options) {
  return (await send(path, options)).json().catch(failingWith("The server’s answer was cut off."));
}

// The data of each server-sent event. A stream that fails or merely ends is an error.
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = "The connection to the server broke.";
  let rest = "";
  for (let part; !(part = await reader.read().catch(failingWith(broken))).done; ) {
    const lines = (rest + part.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
  throw new Error(broken);
}

// Returns the reply's usage, timings, dropped turns and finish reason. An upstream gives fewer.
export async function streamChat(request, { signal, onOpen, onDelta }) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await send("v1/chat/completions", { body, signal });
  onOpen?.(response);
  const ending = {};
  for await (const { choices, usage, timings, dropped } of eventsOf(response)) {
    if (usage) Object.assign(ending, { usage, timings, dropped });
    for (const choice of choices ?? []) {
      ending.reason ??= choice.finish_reason;
      ending.thoughtCut ??= choice.reasoning_cut;
      onDelta(choice.delta ?? {});
    }
  }
  return ending;
}
