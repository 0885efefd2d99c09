// The runs' status, progress and open alerts.

import { episodeKey, navigate, link } from "data/route";
import { metricPrefix } from "data/run";
import { color } from "ui/chart";
import { fold, meter, notice, pill, rewardPill, stat, swatch, table, withCode } from "ui/components";
import { h } from "ui/dom";
import { NONE, counted, duration, number, score, short, words } from "ui/format";
import { EVALUATION_CRASH, evaluationSummary } from "views/evaluation";

const TONES = { running: "live", finished: "good", stopped: "plain", failed: "bad", crashed: "bad" };
const ALERT_STEPS = 3;

export function statusPill(run) {
  return pill(run.status, TONES[run.status]);
}

export function statusSection(runs, shown, params) {
  const problems = shown.map((run) => {
    const name = runs.length > 1 && h("b", `${run.name}: `);
    const crash =
      "It ended without a summary, so it was killed or its machine went down. `freewheel resume` continues it.";
    const error = run.status === "crashed" ? withCode(run.evaluation ? EVALUATION_CRASH : crash) : run.error;
    return [error && notice("bad", name, error), run.faults.map((fault) => notice("warn", name, fault))];
  });
  return [runs.length > 1 ? runTable(runs, shown, params) : runSummary(runs[0], params), problems];
}

function timeLeft(run) {
  return run.status === "running" && run.step_seconds
    ? `about ${duration(run.step_seconds * (run.steps - run.step))} left`
    : null;
}

function runSummary(run, { source }) {
  if (run.evaluation) return evaluationSummary(run, statusPill(run));
  const [model, ...more] = ["model.name", "algorithm.name", "schedule.mode"].map((key) => run.settings[key]);
  const facts = [model && String(model).replace(/^\/.*\//, ""), ...more];
  const { trained, ...dropped } = run.episodes;
  const droppedCounts = Object.entries(dropped)
    .filter(([, count]) => count)
    .map(([state, count]) => `${short(count)} ${state}`);
  const [evaluation] = run.evaluationsOf(source);
  const interval = ["low", "high"].map((end) => run.latest[`eval/${evaluation}/reward_${end}`]);
  return h(
    "section.card.run-summary",
    h(
      "div.identity",
      h("div.line", h("h1", run.name), statusPill(run)),
      h("p.note", facts.filter(Boolean).join(" · ")),
      meter(run.step / run.steps),
      h(
        "p.progress",
        h("b", `Step ${number(run.step)} of ${number(run.steps)}`),
        h("span.note", [run.seconds > 0 && duration(run.seconds), timeLeft(run)].filter(Boolean).join(" · ")),
      ),
    ),
    h(
      "div.stats",
      stat("Reward", score(run.latest[`${metricPrefix(source)}reward`]), source ?? "latest step"),
      evaluation &&
        stat(
          "Validation",
          score(run.latest[`eval/${evaluation}/reward`]),
          interval[0] != null && interval.map(score).join(" to "),
        ),
      stat(
        "Best checkpoint",
        run.best ? `step ${number(run.best.step)}` : NONE,
        run.best && `scores ${score(run.best.value)}`,
      ),
      stat("Episodes trained", short(trained), droppedCounts.join(", ") || "none dropped"),
      stat(
        "Step time",
        duration(run.step_seconds),
        run.has("engine/tokens_per_second") && `${short(run.latest["engine/tokens_per_second"])} tokens/s`,
      ),
    ),
  );
}

function runTable(runs, shown, { source }) {
  const toggle = (run) => {
    const hidden = runs.filter((other) => shown.includes(other) === (other === run));
    navigate({ hide: hidden.map((other) => other.index).join() });
  };
  const rows = runs.map((run) => [
    h(
      "label.line",
      h("input", {
        type: "checkbox",
        name: `show ${run.index}`,
        checked: shown.includes(run),
        onchange: () => toggle(run),
      }),
      swatch(color(run.index)),
      h("b", run.name),
    ),
    statusPill(run),
    run.evaluation
      ? "an evaluation"
      : h(
          "span.line.unbroken",
          meter(run.step / run.steps, color(run.index)),
          `${number(run.step)} of ${number(run.steps)}`,
        ),
    score(run.latest[`${metricPrefix(source)}reward`]),
    score(run.latest[`eval/${run.evaluationsOf(source)[0]}/reward`]),
    h("span.unbroken", duration(run.seconds), timeLeft(run) && h("span.note", `, ${timeLeft(run)}`)),
    run.alerts.length ? pill(run.alerts.length, "warn") : NONE,
  ]);
  return h(
    "section.card.run-table",
    table(["Run", "Status", "Steps", ">Reward", ">Validation", ">Time", ">Alerts"], rows),
  );
}

export function alerts(runs, isOverlay) {
  const open = runs.flatMap((run) => run.alerts.map((alert) => ({ run, alert })));
  const cards = (isCollapse) =>
    open
      .filter(({ alert }) => (alert.kind === "collapse") === isCollapse)
      .map(({ run, alert }) => alertCard(run, alert, isOverlay, open.length === 1));
  return [cards(true), h("div.grid.fitted", cards(false))];
}

/** The filters that find the episodes behind an event. */
export function filtersOfEvent(run, { step, source, since, alarm, message }) {
  const evaluation =
    alarm === "greedy_gap" ? run.evaluations.find((name) => message.includes(` on ${name} `)) : null;
  const first = evaluation ? null : (since ?? Math.max(0, step - ALERT_STEPS + 1));
  return { run: run.index, source, evaluation, first, last: step };
}

function alertCard(run, alert, isOverlay, isAlone) {
  const { step, advice = "", examples = [] } = alert;
  const filters = filtersOfEvent(run, alert);
  const { evaluation } = filters;
  const example = ({ id, reward, text }) =>
    h(
      "a.example",
      { href: link("episodes", { ...filters, episode: episodeKey({ id, evaluation }) }) },
      rewardPill(reward),
      h("b", `#${id}`),
      h("code", text),
    );
  const tone = alert.kind === "collapse" ? "bad" : "warn";
  return h(
    `section.alert.${tone}`,
    h(
      "div.line",
      h("h2", words(alert.alarm ?? alert.kind).replace(/^kl /, "KL ")),
      h("span.note", isOverlay && `${run.name}, `, `since step ${number(step)}`),
      h("a.onward", { href: link("episodes", filters) }, "Its episodes →"),
    ),
    h("p", alert.message.replace(advice, "").trim(), " ", h("span.note", advice)),
    examples.length > 0 &&
      fold(
        `examples ${run.index} ${alert.alarm}`,
        counted(examples.length, "example"),
        examples.map(example),
        isAlone,
      ),
  );
}
