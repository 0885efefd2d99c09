// The small pieces that every view is built from.

import { currentRoute, link, linkWith, navigate, parseRoute } from "data/route";
import { h } from "ui/dom";
import { NONE, number, percent, stepRange } from "ui/format";

const PASSING_REWARD = 1;
const unfolded = new Map();

export function card(title, note, ...content) {
  return h("section.card", h("header", h("h2", title), note && h("span.note", note)), content);
}

/** The page's own words, with what stands in backticks as code. */
export function withCode(text) {
  return text.split("`").map((piece, index) => (index % 2 ? h("code", piece) : piece));
}

export function empty(message) {
  return h("p.empty", withCode(message));
}

export function notice(tone, ...content) {
  return h(`div.notice.${tone}`, { role: "status" }, content);
}

export function pill(text, tone = "plain") {
  return h(`span.pill.${tone}`, text);
}

export function rewardTone(reward) {
  if (reward == null) return "plain";
  if (reward >= PASSING_REWARD) return "good";
  return reward > 0 ? "warn" : "bad";
}

export function rewardPill(reward) {
  return h(
    `span.pill.reward.${rewardTone(reward)}`,
    { title: "Reward" },
    reward == null ? NONE : number(reward),
  );
}

export function swatch(color, isDashed = false) {
  return h(`i.swatch${isDashed ? ".dashed" : ""}`, { style: { "--color": `var(--${color})` } });
}

export function legend(entries) {
  return h(
    "div.legend",
    entries.map(({ label, color, dashed }) => h("span", swatch(color, dashed), label)),
  );
}

export function meter(share, color = "accent") {
  const style = { width: `${100 * Math.min(1, share || 0)}%`, background: `var(--${color})` };
  return h("span.meter", { role: "img", "aria-label": percent(share) }, h("i", { style }));
}

export function stat(label, value, note) {
  return h("div.stat", h("span.label", label), h("strong", value), note && h("span.note", note));
}

/** A heading that begins with ">" marks a column of numbers, which is aligned right. */
export function table(headings, rows) {
  const cell = (tag, content, column) =>
    h(headings[column]?.startsWith?.(">") ? `${tag}.numeric` : tag, content);
  const head = headings.map((text, column) => cell("th", text.replace?.(/^>/, "") ?? text, column));
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((content, column) => cell("td", content, column)),
    ),
  );
  return h("div.scroller", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** A collapsible section. It stays open or closed when a live view is drawn again. */
export function fold(id, summary, content, isOpen = false) {
  const ontoggle = (event) => unfolded.set(id, event.target.open);
  return h("details", { open: unfolded.get(id) ?? isOpen, ontoggle }, h("summary", summary), content);
}

/** A list to choose a parameter from. Each option is a value and its label; `also` changes with it. */
export function choice(label, name, options, params, also = {}) {
  const value = params[name] ?? "";
  const all =
    options.some(([option]) => String(option) === value) || !value ? options : [...options, [value, value]];
  const onchange = (event) => navigate({ ...also, [name]: event.target.value });
  const entries = all.map(([option, text]) =>
    h("option", { value: option, selected: String(option) === value }, text),
  );
  return h(
    "select",
    { name, "aria-label": label, title: label, onchange, "data-set": Boolean(value) },
    entries,
  );
}

export function anyOf(all, names) {
  return [["", all], ...names.map((name) => [name, name])];
}

/** A field is left, and so changes, when a link is pressed. That link must not undo what was typed. */
function addToLinks(name, value) {
  const { view, params } = currentRoute();
  for (const anchor of document.querySelectorAll('main a[href^="#/"]:not(.clear)')) {
    const target = parseRoute(anchor.hash);
    if (target.view === view && target.params[name] === params[name])
      anchor.href = link(view, { ...target.params, [name]: value });
  }
}

export function field(label, name, params, attributes = {}, also = {}) {
  const onchange = (event) => {
    const value = event.target.value.trim();
    event.target.dataset.applied = value;
    addToLinks(name, value);
    navigate({ ...also, [name]: value });
  };
  return h("input", {
    name,
    "aria-label": label,
    placeholder: label,
    value: params[name],
    onchange,
    ...attributes,
  });
}

/** Links of which one is current. Each is its label, its changes to the address, and whether it is current. */
export function segments(entries) {
  const links = entries.map(([label, changes, isCurrent]) =>
    h("a", { href: linkWith(changes), "aria-current": isCurrent && "true" }, label),
  );
  return h("div.segments", links);
}

export function sourceChoice(sources, params, also) {
  return (
    (sources.length > 1 || params.source) &&
    choice("Source", "source", anyOf("All sources", sources), params, also)
  );
}

export function smoothing(params) {
  return segments([
    ["Smoothed", { raw: null }, !params.raw],
    ["Raw", { raw: 1 }, Boolean(params.raw)],
  ]);
}

export function zoomReset({ first, last }) {
  const isValid = Number(first ?? 0) + Number(last ?? 0) >= 0;
  const range = last ? stepRange(Number(first ?? 0), Number(last)) : `From step ${first}`;
  const label = isValid ? range : "Show every step";
  const href = linkWith({ first: null, last: null });
  return (first || last) && h("a.chip", { href, title: "Show every step" }, label, h("b", "×"));
}

export const MEAN_RULE =
  "Like the reward curve and the task map, a mean leaves out episodes that are stale, unused or waiting, " +
  "or that have no reward. Only an evaluation's own score counts its failures against it.";

/** A mean reward, and how many of the episodes it leaves out. */
export function meanNote({ count, counted: included, reward }) {
  const without = included < count ? ` over ${number(included)} of them` : "";
  return included > 0 && h("span.note", { title: MEAN_RULE }, `mean reward ${number(reward)}${without}`);
}

export function command(text) {
  return h("code.command", text);
}

export function hint(text) {
  return h("span.hint", text);
}
