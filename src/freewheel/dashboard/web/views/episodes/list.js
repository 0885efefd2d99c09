// The list of episodes with its filters, and beside it the one that is being read.

import { catchQueryError } from "data/api";
import { report } from "data/report";
import { currentRoute, episodeKey, link, linkWith, navigate } from "data/route";
import {
  anyOf,
  choice,
  empty,
  field,
  meanNote,
  notice,
  pill,
  rewardPill,
  sourceChoice,
  withCode,
} from "ui/components";
import { fill, h } from "ui/dom";
import { counted, number, words } from "ui/format";
import { episodeView } from "views/episodes/episode";
import { Place } from "views/episodes/place";

const FILTERS = "evaluation first last source task state ending least most tool counted".split(" ");
/** These have to look inside the episodes, so their matches are counted as they are found. */
const CONTENTS = ["text", "calls"];
const PROBLEMS = [
  ["", "Any calls"],
  ["any", "Any problem"],
  ["error", "An error"],
  ["fault", "A fault"],
  ["invalid", "Malformed"],
];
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
/** The address follows the keys only once they pause, since browsers drop changes that come too fast. */
const KEY_MILLISECONDS = 80;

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
    field("Search text or an id", "text", params, { type: "search" }, CLEAR_SELECTION),
    run.evaluations.length > 0 &&
      choice("Training or evaluation", "evaluation", sets, params, { ...CLEAR_SELECTION, state: null }),
    sourceChoice(run.sources, params, CLEAR_SELECTION),
    range("Step", ["first", "last"], { min: 0 }),
    range("Reward", ["least", "most"], { step: "any" }),
    choice("Ending", "ending", anyOf("Any ending", ENDINGS), params, CLEAR_SELECTION),
    run.tools.length > 0 && choice("Tool", "tool", anyOf("Any tool", run.tools), params, CLEAR_SELECTION),
    choice("Calls", "calls", PROBLEMS, params, CLEAR_SELECTION),
    !params.evaluation && choice("State", "state", anyOf("Any state", STATES), params, CLEAR_SELECTION),
    run.evaluation && choice("State", "state", anyOf("Any state", ["failed"]), params, CLEAR_SELECTION),
    choice("Order", "order", ORDERS, params, CLEAR_SELECTION),
    params.task && h("a.chip", { href: linkWith({ task: null }) }, `Task ${params.task}`, h("b", "×")),
    params.counted && h("a.chip", { href: linkWith({ counted: null }) }, "Trained or filtered", h("b", "×")),
    [...FILTERS, ...CONTENTS].some((name) => params[name]) &&
      h("a.clear", { href: link("episodes", { run: params.run }) }, "Clear"),
  ];
}

/** New episodes don't move the list while it is being read: a button offers them, unless the list is empty. */
export async function body({ run, runs, params, isRefresh, wasCutOff }) {
  const pick = (names) => Object.fromEntries(names.map((name) => [name, params[name]]));
  const search = pick([...FILTERS, ...CONTENTS, "order"]);
  const name = JSON.stringify([run.id, search]);
  const isShown = list?.name === name && list.root.isConnected && !(wasCutOff && list.hasFailed);
  if (isRefresh && isShown && (list.first || list.isSearch)) return list.offerReload(run);
  const isNew = !isShown || isRefresh;
  if (isNew) {
    list = new EpisodeList(name, run, runs, pick(FILTERS), search);
    await list.open();
  }
  await list.showEpisode(params);
  if (isNew && list.first && !list.isSearch) list.showCount();
  return list.root;
}

export function afterDraw() {
  if (list?.root.isConnected) list.place.restore();
}

class EpisodeList {
  #loading = Promise.resolve();
  #moving = Promise.resolve();
  #keyTimer = null;

  constructor(name, run, runs, filters, search) {
    Object.assign(this, { name, run, runs, filters, search, next: null, first: null, selected: null });
    this.isSearch = CONTENTS.some((key) => search[key]);
    this.isComplete = false;
    this.hasFailed = false;
    /** By key, in the order of the list. */
    this.entries = new Map();
    this.count = h("span.count", "Episodes");
    this.reloadButton = h("button.small", { hidden: true, onclick: () => this.reload() }, "Show newer");
    this.tasks = h("div.found-tasks");
    this.rows = h("div.rows");
    this.foot = h("div.foot");
    this.pane = h("section.card.pane");
    const scroller = h("div.scroll", this.tasks, this.rows, this.foot);
    this.place = new Place(name, scroller, this.entries);
    const sample = report && h("p.note.sample", "A saved report holds only a sample of the episodes.");
    this.root = h(
      "div.browser",
      h("section.card.list", h("header", this.count, this.reloadButton), sample, scroller),
      this.pane,
    );
  }

  /** Loads the first page, and as many more as it takes to return to the reader's place. */
  async open() {
    if (this.search.text) await this.#lookUp(this.search.text);
    await this.#loadPage();
    while (!this.isComplete && this.place.needsMoreRows()) await this.#loadPage();
    if (this.isSearch) this.loadUntil(FULL_PAGE);
  }

  /** What has the text as its id comes first, whatever the filters. */
  async #lookUp(text) {
    const { episodes, tasks } = await this.run.request("lookup", { text });
    this.#append(episodes);
    const taskLink = ([evaluation, count]) =>
      h(
        "a",
        { href: link("episodes", { run: this.run.id, evaluation, task: text }) },
        `Task ${text} has ${counted(count, "episode")} in ${evaluation || "training"} →`,
      );
    fill(this.tasks, Object.entries(tasks).map(taskLink));
  }

  /** Counting takes longer than listing, so nothing waits for it. */
  async showCount() {
    const describe = async () => {
      const { evaluation, ...others } = this.filters;
      const sample = report && `${number(this.entries.size)} in the sample`;
      if (sample && Object.values(others).some(Boolean)) return sample;
      const totals = await this.run.request("count", this.filters);
      const all = counted(totals.count, "episode");
      return [sample ? `${number(this.entries.size)} of the run's ${all}` : all, meanNote(totals)];
    };
    fill(this.count, await this.#catch(describe, (message) => message));
  }

  #catch(build, show) {
    return catchQueryError(build, (message) => {
      this.hasFailed = true;
      return show(withCode(message));
    });
  }

  #append(episodes) {
    for (const episode of episodes) {
      const key = episodeKey(episode);
      if (this.entries.has(key)) continue;
      this.entries.set(key, row(episode, episode.evaluation !== (this.search.evaluation ?? "")));
      this.rows.append(this.entries.get(key));
      this.first ??= key;
    }
  }

  async #loadPage() {
    const after = this.next && JSON.stringify(this.next);
    const page = await this.run.request("episodes", { ...this.search, after });
    const hadNone = !this.first;
    this.next = page.next;
    this.isComplete = !page.next;
    this.#append(page.episodes);
    const more = h("button", { onclick: () => this.loadUntil(this.entries.size + FULL_PAGE) }, "Show more");
    fill(this.foot, this.isComplete ? !this.first && empty(this.#whyEmpty()) : more, this.#inherited());
    const extent = report ? " in the sample" : !this.isComplete && " so far";
    if (this.isSearch) fill(this.count, `${number(this.entries.size)} found`, extent);
    if (hadNone && this.first && this.root.isConnected) await this.showEpisode(currentRoute().params);
    else this.#mark();
  }

  #whyEmpty() {
    return this.tasks.hasChildNodes() ? "No other episode matches." : "No episode matches.";
  }

  /** A fork has its parent's curves, but not its episodes. */
  #inherited() {
    const { fork } = this.run;
    if (!fork?.step || !this.isComplete || Number(this.search.first ?? 0) > fork.step) return null;
    const parent = this.run.parentAmong(this.runs);
    const last = Math.min(fork.step, this.search.last ?? fork.step);
    const href = parent && link("episodes", { ...this.search, last, run: parent.id });
    return h(
      "p.empty",
      `The episodes up to step ${number(fork.step)} belong to the run that this one was forked from, `,
      parent ? h("a", { href }, parent.name) : fork.parent,
      ".",
    );
  }

  /** A search returns short pages, so this may take many. Calls take turns, since each page follows the last. */
  loadUntil(wanted) {
    const isWanted = () => list === this && currentRoute().view === "episodes" && this.entries.size < wanted;
    const load = async () => {
      while (!this.isComplete && isWanted()) {
        fill(this.foot, empty("Searching…"));
        await this.#loadPage();
      }
    };
    const showFailure = (message) => fill(this.foot, notice("bad", message));
    this.#loading = this.#loading.then(() => this.#catch(load, showFailure));
    return this.#loading;
  }

  offerReload(run) {
    this.reloadButton.hidden = run.evaluation ? run === this.run : run.step === this.run.step;
    return this.root;
  }

  reload() {
    this.name = null;
    this.place.forget();
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  async showEpisode(params) {
    const key = params.episode ?? this.first;
    // Keys may have moved the selection on since this address was read.
    if (!this.#keyTimer) this.selected = currentRoute().params.episode ?? this.first;
    const pending = this.#catch(
      () => (key ? episodeView(this.run, key, params) : empty("No episode to show.")),
      (message) => notice("bad", message),
    );
    this.latestRequest = pending;
    const content = await pending;
    if (pending !== this.latestRequest) return;
    fill(this.pane, h("a.back", { href: linkWith({ episode: null }) }, "← All episodes"), content);
    this.root.classList.toggle("reading", Boolean(params.episode));
    for (const [other, entry] of this.entries) entry.href = linkWith({ episode: other });
    this.#mark();
  }

  #mark() {
    this.rows.querySelector('[aria-current="true"]')?.removeAttribute("aria-current");
    this.entries.get(this.selected)?.setAttribute("aria-current", "true");
  }

  /** Selects the next or the previous episode. Presses wait their turn while a page is loaded. */
  move(direction) {
    const step = async () => {
      const place = [...this.entries.keys()].indexOf(this.selected) + direction;
      if (place >= this.entries.size) await this.loadUntil(place + 1);
      const key = [...this.entries.keys()][place];
      if (!key) return;
      this.selected = key;
      this.#mark();
      this.entries.get(key).scrollIntoView({ block: "nearest" });
      delete document.body.dataset.shown;
      clearTimeout(this.#keyTimer);
      this.#keyTimer = setTimeout(() => this.#followKeys(), KEY_MILLISECONDS);
    };
    this.#moving = this.#moving.then(step);
  }

  #followKeys() {
    this.#keyTimer = null;
    if (list !== this || currentRoute().view !== "episodes") return;
    if (this.selected === currentRoute().params.episode) dispatchEvent(new HashChangeEvent("hashchange"));
    else navigate({ episode: this.selected });
  }
}

function row(episode, isOfAnotherList) {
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
        isOfAnotherList && pill(episode.evaluation || "training", "accent"),
        !isUsual && pill(episode.state, episode.state === "failed" ? "bad" : "plain"),
        h("span.note", facts.filter(Boolean).join(" · ")),
        h("span.step", `step ${number(episode.step)}`),
      ),
      h("p.excerpt", episode.excerpt || "(no text)"),
    ),
  );
}

addEventListener("keydown", (event) => {
  const direction = { j: 1, k: -1 }[event.key];
  if (!direction || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  if (list?.root.isConnected) list.move(direction);
});
for (const name of ["pointerdown", "beforeunload"])
  addEventListener(name, () => list?.root.isConnected && list.place.saveNow(), true);
