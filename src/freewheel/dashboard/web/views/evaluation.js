// The summary of a folder of `freewheel eval`, in place of a run's.

import { link } from "data/route";
import { card, stat, table } from "ui/components";
import { h } from "ui/dom";
import { counted, number, score } from "ui/format";

export const EVALUATION_CRASH =
  "It was killed or its machine went down. The `freewheel eval` command that began it resumes it.";

export function evaluationSummary(run, status) {
  const stats = run.evaluations.map((name) => {
    const { reward, interval, episodes, failed } = scoresOf(run, `eval/${name}/`);
    return [
      stat(name, reward, interval && `95% interval ${interval}`),
      stat(
        "Episodes",
        h("a", { href: link("episodes", { run: run.id, evaluation: name }) }, episodes ?? "so far"),
        failed > 0 && `and ${counted(failed, "failure")}`,
      ),
    ];
  });
  return [
    h(
      "section.card.run-summary",
      h(
        "div.identity",
        h("div.line", h("h1", run.name), status),
        h("p.note", `An evaluation of ${run.evaluation.model}`),
      ),
      h("div.stats", stats),
    ),
    run.evaluations.map((name) => breakdown(run, name)),
  ];
}

function scoresOf(run, prefix) {
  const [reward, low, high, episodes, failed] = [
    "reward",
    "reward_low",
    "reward_high",
    "episodes",
    "failed",
  ].map((name) => run.latest[prefix + name]);
  const interval = low != null && `${score(low)} to ${score(high)}`;
  return { reward: score(reward), interval, episodes: episodes == null ? null : number(episodes), failed };
}

function breakdown(run, name) {
  const prefix = `eval/${name}/by/`;
  const rows = run.between(prefix, "/reward").map((part) => {
    const { reward, interval, episodes } = scoresOf(run, `${prefix}${part}/`);
    const [, column, value] = part.match(/^(.*)\/(.*)$/s);
    return [column, value.replaceAll("%2F", "/").replaceAll("%25", "%"), reward, interval, episodes];
  });
  const headings = ["Column", "Value", ">Reward", ">95% interval", ">Episodes"];
  return rows.length > 0 && card(`${name} by category`, null, table(headings, rows));
}
