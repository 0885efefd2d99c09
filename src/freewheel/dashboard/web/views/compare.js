// Two evaluations of the same tasks: the difference, the tasks won and lost, and their episodes side by side.

import { catchQueryError, request } from "data/api";
import { report } from "data/report";
import { link, linkWith } from "data/route";
import { card, choice, empty, fold, notice, pill, rewardPill, stat, table } from "ui/components";
import { fill, h } from "ui/dom";
import { counted, number, percent, score, words } from "ui/format";
import { sharedMessages } from "views/episodes/group";
import { transcript } from "views/episodes/transcript";

const NO_TASK = { task: null, value: null };
const NEEDS_TWO =
  "A comparison needs two evaluations of the same tasks: two steps of a run, two runs, or folders of `freewheel eval`.";
const pickers = h("div.pickers");

let latest = null;

/** Only the server knows the choices, so `body` fills them in. */
export function controls() {
  return pickers;
}

export async function body({ runs, params, isRefresh }) {
  const { evaluation, a, b, by, value } = params;
  const query = { evaluation, a, b, by, value };
  const name = JSON.stringify(query);
  if (isRefresh || latest?.name !== name || !document.querySelector(".changed"))
    latest = { name, answer: await request("comparison", query) };
  const { answer } = latest;
  if (!(isRefresh && pickers.contains(document.activeElement))) drawPickers(answer, params);
  if (answer.choices.length < 2) return empty(NEEDS_TWO);
  if (answer.error) return notice("bad", answer.error);
  const { comparison } = answer;
  const runOf = (side) => runs[answer.choices.find(({ key }) => key === answer[side]).run];
  return [
    summary(comparison),
    comparison.notes.map((note) => notice("warn", note)),
    comparison.prompts && prompts(comparison.prompts),
    Object.entries(comparison.by).map(([column, parts]) => breakdown(column, parts)),
    await changedTasks(comparison, { a: runOf("a"), b: runOf("b") }, params),
  ];
}

function drawPickers(answer, params) {
  if (report || !answer.choices.length) return fill(pickers);
  const focused = pickers.contains(document.activeElement) && document.activeElement.name;
  const named = (names) => names.map((name) => [name, name]);
  const sides = answer.choices.map(({ key, label }) => [key, label]);
  const columns = [["", "The recipe's categories"], ...named(answer.columns ?? [])];
  const reset = { ...NO_TASK, a: null, b: null, by: null };
  fill(
    pickers,
    answer.evaluations.length > 1 &&
      choice("Evaluation", "evaluation", named(answer.evaluations), answer, reset),
    ["a", "b"].map((side) =>
      h("label.line", side.toUpperCase(), choice(`Side ${side.toUpperCase()}`, side, sides, answer, NO_TASK)),
    ),
    (columns.length > 1 || params.by) &&
      h("label.line", "By", choice("Column", "by", columns, params, NO_TASK)),
  );
  if (focused) pickers.querySelector(`[name="${focused}"]`)?.focus();
}

function change(value) {
  return `${value > 0 ? "+" : ""}${score(value)}`;
}

function interval({ low, high }) {
  return `${change(low)} to ${change(high)}`;
}

function tone({ low, high }) {
  if (low > 0) return "good";
  return high < 0 ? "bad" : "plain";
}

function summary({ evaluation, a, b, verdict, overall }) {
  return h(
    "section.card.run-summary",
    h("div.identity", h("h1", verdict), h("p.note", `${evaluation} · ${counted(overall.tasks, "task")}`)),
    h(
      "div.stats",
      stat("A", score(overall.a), a),
      stat("B", score(overall.b), b),
      stat("B − A", change(overall.difference), `95% interval ${interval(overall)}`),
      stat("Won", number(overall.won)),
      stat("Lost", number(overall.lost)),
    ),
  );
}

function breakdown(column, parts) {
  const all = Object.values(parts);
  const reach = Math.max(...all.flatMap(({ low, high }) => [-low, high]));
  const hasCalls = all.some((part) => part.a_calls_a_tool || part.b_calls_a_tool);
  const rows = Object.entries(parts).map(([value, part]) => [
    report ? value : h("a", { href: linkWith({ by: column, value, task: null }) }, value),
    number(part.tasks),
    score(part.a),
    score(part.b),
    number(part.won),
    number(part.lost),
    change(part.difference),
    interval(part),
    intervalBar(part, reach),
    hasCalls && `${percent(part.a_calls_a_tool)} to ${percent(part.b_calls_a_tool)}`,
  ]);
  const headings = [column, ">Tasks", ">A", ">B", ">Won", ">Lost", ">B − A", ">95% interval", ""];
  return card(`By ${column}`, null, table([...headings, hasCalls ? ">Calls a tool" : ""], rows));
}

/** 0 is in the middle, and `reach` at the right end. */
function intervalBar(part, reach) {
  const place = (value) => `${50 + (50 * value) / reach}%`;
  const style = { left: place(part.low), right: place(-part.high) };
  return h(`span.interval.${tone(part)}`, { "aria-hidden": "true" }, h("i", { style }));
}

function prompts(check) {
  const found = check.first_difference;
  const counts = `${number(check.same_prompts)} of ${counted(check.prompts, "prompt")} have the same tokens on both sides, and so do ${number(check.same_episodes)} of ${counted(check.episodes, "whole episode")}.`;
  const row = (side, text, token) => [
    side,
    h("code", JSON.stringify(found.before).slice(1, -1), h("mark", JSON.stringify(text).slice(1, -1))),
    token ?? "the prompt ends",
  ];
  return card(
    "Prompts",
    counts,
    found && [
      h("p", `They first differ in task ${found.task}, turn ${found.turn}, at token ${found.position}.`),
      table(
        ["Side", "Text", ">Token id"],
        [row("A", found.a, found.a_token), row("B", found.b, found.b_token)],
      ),
    ],
  );
}

async function changedTasks(comparison, runs, params) {
  const { won, lost, overall, by } = comparison;
  const filter = params.by && params.value && by[params.by][params.value];
  const totals = filter || overall;
  const tasks = [...won, ...lost];
  const shown = tasks.find(({ task }) => task === params.task) ?? tasks[0];
  const list = (title, listed, total) =>
    listed.length > 0 && [
      h("h3", title, h("span.note", listed.length < total ? ` ${listed.length} of ` : " ", number(total))),
      listed.map((task) => taskEntry(task, task === shown)),
    ];
  const clear =
    filter && h("a.chip", { href: linkWith(NO_TASK) }, `${params.by} ${params.value}`, h("b", "×"));
  const pair = shown
    ? await catchQueryError(
        () => sideBySide(shown, comparison, runs),
        (message) => notice("bad", message),
      )
    : empty("No task was won or lost.");
  const entries = h("div.entries", list("Won", won, totals.won), list("Lost", lost, totals.lost));
  const scrollTop = document.querySelector(".changed .entries")?.scrollTop ?? 0;
  requestAnimationFrame(() => entries.scrollTo(0, scrollTop));
  return h(
    "div.changed",
    (shown || clear) && h("section.card.tasks", clear, entries),
    h("section.card.pair", pair),
  );
}

function taskEntry({ task, a, b }, isShown) {
  return h(
    "a.entry",
    { href: linkWith({ task }), "aria-current": String(isShown) },
    h("span.line", rewardPill(a), "→", rewardPill(b)),
    h("span.excerpt", { title: task }, task),
  );
}

async function sideBySide(task, comparison, runs) {
  const sides = ["a", "b"];
  const episodes = await Promise.all(
    sides.map((side) => runs[side].request("episode", { id: task[`${side}_episode`], evaluated: true })),
  );
  const shared = sharedMessages(episodes);
  const column = (side, index) => {
    const episode = episodes[index];
    const address = { run: runs[side].id, evaluation: comparison.evaluation, episode: `e${episode.id}` };
    return h(
      "div.column",
      h(
        "header.line",
        rewardPill(episode.reward),
        h("b", `${side.toUpperCase()}: ${comparison[side]}`),
        episode.ending && pill(words(episode.ending)),
        h("a.onward", { href: link("episodes", address) }, `#${episode.id}`),
      ),
      episode.error && notice("bad", episode.error),
      transcript(episode, { from: shared }),
    );
  };
  const start = `They begin with the same ${shared > 1 ? `${shared} messages` : "message"}`;
  return [
    h("h2", `Task ${task.task}`),
    shared > 0 && fold("compared", start, transcript(episodes[0], { until: shared }), true),
    h("div.columns", sides.map(column)),
  ];
}
