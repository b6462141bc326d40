// Shows the turns. A reply's text is only ever added to, so that it can be selected while it grows.

import { button, el, fill, hint, notices, redraw, row } from "../shared/dom.js";
import { copy } from "../shared/forms.js";
import { cacheStory, phaseFigures } from "../shared/timings.js";
import { count, counted, joined } from "../shared/words.js";
import { hasContent, isWhole } from "./turns.js";

const ENDINGS = { stopped: "Stopped", reloaded: "Stopped by a reload of the page" };

export function questionView({ text, images }) {
  const shown = images.map(({ name, url }) => (url ? el("img", { src: url, alt: name }) : hint(`${name} was lost in a reload, and is not sent.`)));
  const parts = [el("div", { className: "row images" }, shown), el("div", { className: "text" }, text)];
  return { element: el("div", { className: "message user" }, parts) };
}

// `page` says what can be done with the reply, and does it.
export class ReplyView {
  constructor(page) {
    this.page = page;
    this.label = el("summary");
    this.thought = el("div", { className: "thought" });
    this.thinking = el("details", { className: "thinking" }, this.label, this.thought);
    this.text = el("div", { className: "text" });
    this.calls = el("div", { className: "fields" });
    this.footer = el("footer");
    this.element = el("div", { className: "message assistant" }, this.thinking, this.text, this.calls, this.footer);
  }

  update(reply) {
    const isRunning = reply.state === "running";
    const thinks = isRunning && !reply.text && !reply.calls.length;
    const spent = reply.ending?.usage?.completion_tokens_details?.reasoning_tokens;
    this.thinking.hidden = !reply.thought;
    fill(this.label, thinks ? "Thinking…" : spent ? `Thought for ${counted(spent, "token")}` : "Thinking");
    grow(this.thought, reply.thought);
    grow(this.text, reply.text);
    const can = this.page.abilities(reply);
    const calls = reply.calls.map((call) => [call.name, call.arguments]);
    redraw(this.calls, [calls, isRunning, can.goOn], () => this.drawCalls(reply, isRunning, can.goOn));
    redraw(this.footer, [reply.state, hasContent(reply), can], () =>
      isRunning ? !hasContent(reply) && hint("Waiting for the model…") : this.drawFooter(reply, can),
    );
  }

  drawCalls(reply, isRunning, isOpen) {
    const views = reply.calls.map((call) => {
      const oninput = (event) => (call.result = event.target.value);
      const result = el("textarea", { className: "code", rows: 2, value: call.result, readOnly: !isOpen, oninput });
      const rest = isWhole(call) ? el("label", {}, `Result of ${call.name}`, result) : hint("This call is unfinished, and is not sent back.");
      return el("div", { className: "call" }, hint("Calls ", el("code", {}, call.name)), el("pre", {}, call.arguments), !isRunning && rest);
    });
    const waits = isOpen && reply.calls.some(isWhole);
    return [views, waits && row(button("Send results", this.page.sendResults, { className: "small primary" }))];
  }

  drawFooter(reply, can) {
    const action = (text, work) => button(text, work, { className: "small quiet" });
    return [
      reply.error && el("p", { className: "error", role: "alert" }, `The reply broke off here. ${reply.error}`),
      notices([...reply.notes, ...cuts(reply.ending ?? {})]),
      reply.ending ? account(reply) : ENDINGS[reply.state] && hint(ENDINGS[reply.state]),
      row(
        reply.text && action("Copy", (pressed) => copy(pressed, this.text)),
        reply.text && can.listen && action("Listen", (pressed) => this.page.listen(pressed, reply.text)),
        can.showPrompt && action("View prompt", (pressed) => this.page.showPrompt(pressed, reply)),
        can.goOn && action("Try again", this.page.retry),
      ),
    ];
  }
}

function grow(box, text) {
  if (!text) return;
  const node = box.firstChild ?? box.appendChild(new Text());
  node.appendData(text.slice(node.length));
}

function cuts({ reason, thoughtCut, dropped }) {
  return [
    reason === "length" && "The reply was cut at the token limit.",
    thoughtCut && "The server closed the thought before the model had.",
    dropped?.messages && `The chat is too long for the model, which did not get its first ${counted(dropped.messages, "message")}.`,
    !dropped?.messages && dropped?.tokens && `The prompt is too long for the model, which did not get ${counted(dropped.tokens, "token")} of it.`,
  ].filter(Boolean);
}

function account({ options, ending: { usage, timings } }) {
  const cached = usage?.prompt_tokens_details?.cached_tokens;
  const summary = joined(
    options.model,
    usage && counted(usage.completion_tokens, "token"),
    timings?.tokens_per_second && `${timings.tokens_per_second.toFixed(1)} tokens/s`,
    Number.isInteger(cached) && `${count(cached)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
  );
  if (!timings?.cache) return hint(summary);
  return el("details", {}, el("summary", {}, summary), phaseFigures(timings), hint(cacheStory(timings.cache, cached, usage.prompt_tokens)));
}
