// Keeps the open page fresh, and says so when it is not.

import { $, say } from "../shared/dom.js";
import { loadSession } from "../shared/session.js";

const PATIENCE_SECONDS = 8;
const RETRY_SECONDS = 2;

const banner = $("#page-error");
const freshAt = new Map();
let current = null;

// Ends the watch before it. A page is told whether it has just been opened or been out of touch.
export async function watch(section, page) {
  current?.abort();
  const { signal } = (current = new AbortController());
  if (section.dataset.state === "fresh") section.dataset.state = "checking";
  for (let isNew = true; !signal.aborted; ) {
    try {
      await inTime(signal, async (limited) => {
        if (isNew) await loadSession(limited);
        await page.refresh(limited, isNew);
      });
      isNew = false;
      markFresh(section);
    } catch (error) {
      if (signal.aborted) return;
      if ([401, 403].includes(error.status)) return markRefused(section, error);
      isNew = true;
      markStale(section, error);
    }
    const seconds = isNew ? RETRY_SECONDS : page.SECONDS;
    if (!seconds || document.hidden) return;
    await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  }
}

async function inTime(signal, work) {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), 1000 * PATIENCE_SECONDS);
  try {
    await work(AbortSignal.any([signal, limit.signal]));
  } catch (error) {
    throw limit.signal.aborted ? new Error("The server does not answer.") : error;
  } finally {
    clearTimeout(timer);
  }
}

function markFresh(section) {
  section.dataset.state = "fresh";
  freshAt.set(section, new Date());
  say(banner);
}

function markStale(section, error) {
  const isShown = section.dataset.state && $(".live", section);
  if (isShown) section.dataset.state = "stale";
  const age = isShown ? ` This is how things stood at ${freshAt.get(section).toLocaleTimeString()}.` : "";
  say(banner, `${error.message}${age} Trying again…`);
}

function markRefused(section, error) {
  delete section.dataset.state;
  say(banner, error.status === 401 ? "This server needs a valid key. Press Key to enter one." : error.message);
}
