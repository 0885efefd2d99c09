// The list of episodes with its filters, and beside it the one that is being read.

import { catchQueryError } from "data/api";
import { report } from "data/report";
import { linkWith, episodeKey, currentRoute, link } from "data/route";
import { anyOf, choice, empty, field, notice, pill, rewardPill, sourceChoice } from "ui/components";
import { fill, h } from "ui/dom";
import { counted, number, words } from "ui/format";
import { episodeView } from "views/episodes/episode";

const FILTERS = ["evaluation", "first", "last", "source", "task", "state", "ending", "least", "most", "tool"];
const STATES = ["trained", "waiting", "stale", "filtered", "failed", "unused"];
const ENDINGS = ["answered", "finished", "max_turns", "max_tokens", "timeout"];
const ORDERS = [
  ["", "Newest first"],
  ["oldest", "Oldest first"],
  ["highest", "Highest reward"],
  ["lowest", "Lowest reward"],
  ["overpaid", "Reward most above audit"],
];
const CLEAR_SELECTION = { episode: null };
const FULL_PAGE = 50;

let list = null;

export function controls({ run, params }) {
  const range = (label, names, attributes) =>
    h(
      "span.range",
      label,
      names.map((name, end) =>
        field(
          ["from", "to"][end],
          name,
          params,
          { type: "number", "aria-label": `${label} ${["from", "to"][end]}`, ...attributes },
          CLEAR_SELECTION,
        ),
      ),
    );
  const sets = run.evaluations.map((name) => [name, `Evaluation: ${name}`]);
  if (!run.evaluation) sets.unshift(["", "Training"]);
  return [
    field("Search the text", "text", params, { type: "search" }, CLEAR_SELECTION),
    run.evaluations.length > 0 &&
      choice("Training or evaluation", "evaluation", sets, params, { ...CLEAR_SELECTION, state: null }),
    sourceChoice(run.sources, params, CLEAR_SELECTION),
    range("Step", ["first", "last"], { min: 0 }),
    range("Reward", ["least", "most"], { step: "any" }),
    choice("Ending", "ending", anyOf("Any ending", ENDINGS), params, CLEAR_SELECTION),
    run.tools.length > 0 && choice("Tool", "tool", anyOf("Any tool", run.tools), params, CLEAR_SELECTION),
    !params.evaluation && choice("State", "state", anyOf("Any state", STATES), params, CLEAR_SELECTION),
    run.evaluation && choice("State", "state", anyOf("Any state", ["failed"]), params, CLEAR_SELECTION),
    choice("Order", "order", ORDERS, params, CLEAR_SELECTION),
    params.task && h("a.chip", { href: linkWith({ task: null }) }, `Task ${params.task}`, h("b", "×")),
    [...FILTERS, "text"].some((name) => params[name]) &&
      h("a", { href: link("episodes", { run: params.run }) }, "Clear"),
  ];
}

/** New episodes don't move the list while it is being read: a button offers them, unless the list is empty. */
export async function body({ run, params, isRefresh }) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, params[name]]));
  const search = { ...filters, text: params.text, order: params.order };
  const name = JSON.stringify([run.index, search]);
  if (isRefresh && list?.name === name && (list.first || search.text)) return list.offerReload(run);
  const isNew = list?.name !== name || !list.root.isConnected || isRefresh;
  if (isNew) {
    list = new EpisodeList(name, run, filters, search);
    await list.loadPage(FULL_PAGE);
  }
  await list.showEpisode(params);
  if (isNew && list.first && !search.text) list.showCount();
  return list.root;
}

class EpisodeList {
  constructor(name, run, filters, search) {
    Object.assign(this, { name, run, filters, search, searched: 0, found: 0, next: null, first: null });
    this.count = h("span.count", "Episodes");
    this.reloadButton = h("button.small", { hidden: true, onclick: () => this.reload() }, "Show newer");
    this.rows = h("div.rows");
    this.foot = h("div.foot");
    this.pane = h("section.card.pane");
    const sample = report && h("p.note.sample", "A saved report holds only a sample of the episodes.");
    this.root = h(
      "div.browser",
      h(
        "section.card.list",
        h("header", this.count, this.reloadButton),
        sample,
        h("div.scroll", this.rows, this.foot),
      ),
      this.pane,
    );
  }

  /** Counting takes longer than listing, so nothing waits for it. */
  async showCount() {
    const describe = async () => {
      const { count, reward } = await this.run.request("count", this.filters);
      return [counted(count, "episode"), reward != null && h("span.note", `mean reward ${number(reward)}`)];
    };
    fill(this.count, await catchQueryError(describe, (message) => message));
  }

  /** A search for text returns short pages, so this keeps loading until `wanted` are found. */
  async loadPage(wanted) {
    const page = await this.run.request("episodes", {
      ...this.search,
      after: this.next && JSON.stringify(this.next),
    });
    const hadNone = !this.first;
    Object.assign(this, {
      next: page.next,
      found: this.found + page.episodes.length,
      searched: this.searched + page.searched,
    });
    this.first ??= page.episodes[0];
    this.rows.append(...page.episodes.map(row));
    if (this.search.text)
      fill(
        this.count,
        `${number(this.found)} found`,
        h("span.note", `among ${counted(this.searched, "episode")}`),
      );
    if (hadNone && this.root.isConnected) await this.showEpisode(currentRoute().params);
    if (!this.next) fill(this.foot, !this.first && empty("No episode matches."));
    else if (this.found < wanted) this.loadMore(wanted);
    else fill(this.foot, h("button", { onclick: () => this.loadMore(this.found + FULL_PAGE) }, "Show more"));
  }

  loadMore(wanted) {
    if (list !== this || currentRoute().view !== "episodes") return;
    fill(this.foot, empty("Searching…"));
    catchQueryError(
      () => this.loadPage(wanted),
      (message) => fill(this.foot, notice("bad", message)),
    );
  }

  offerReload(run) {
    this.reloadButton.hidden = run.step === this.run.step;
    return this.root;
  }

  reload() {
    this.name = null;
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  async showEpisode(params) {
    const key = params.episode ?? (this.first && episodeKey(this.first));
    const pending = catchQueryError(
      () => (key ? episodeView(this.run, key, params) : empty("No episode to show.")),
      (message) => notice("bad", message),
    );
    this.latestRequest = pending;
    const content = await pending;
    if (pending !== this.latestRequest) return;
    fill(this.pane, h("a.back", { href: linkWith({ episode: null }) }, "← All episodes"), content);
    this.root.classList.toggle("reading", Boolean(params.episode));
    for (const entry of this.rows.children) {
      entry.href = linkWith({ episode: entry.dataset.key });
      entry.setAttribute("aria-current", entry.dataset.key === key);
    }
  }
}

function row(episode) {
  const key = episodeKey(episode);
  const isUsual = ["trained", "evaluated"].includes(episode.state);
  const facts = [
    episode.source,
    counted(episode.turns, "turn"),
    episode.ending && words(episode.ending),
    episode.errors > 0 && counted(episode.errors, "error"),
  ];
  return h(
    "a.entry",
    { href: linkWith({ episode: key }), "data-key": key },
    rewardPill(episode.reward),
    h(
      "div",
      h(
        "div.line",
        h("b", `#${episode.id}`),
        !isUsual && pill(episode.state, episode.state === "failed" ? "bad" : "plain"),
        h("span.note", facts.filter(Boolean).join(" · ")),
        h("span.step", `step ${number(episode.step)}`),
      ),
      h("p.excerpt", episode.excerpt || "(no text)"),
    ),
  );
}

addEventListener("keydown", (event) => {
  const direction = { j: "nextElementSibling", k: "previousElementSibling" }[event.key];
  if (!direction || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  const neighbour = document.querySelector('.entry[aria-current="true"]')?.[direction];
  neighbour?.scrollIntoView({ block: "nearest" });
  neighbour?.click();
});
