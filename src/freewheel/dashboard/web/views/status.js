// The runs' status, progress and open alerts.

import { report } from "data/report";
import { episodeKey, navigate, link } from "data/route";
import { metricPrefix } from "data/run";
import { color } from "ui/chart";
import { command, fold, meter, notice, pill, rewardPill, stat, swatch, table, withCode } from "ui/components";
import { h } from "ui/dom";
import { NONE, counted, duration, number, score, short, words } from "ui/format";
import { EVALUATION_CRASH, evaluationSummary } from "views/evaluation";

const TONES = { running: "live", finished: "good", stopped: "plain", failed: "bad", crashed: "bad" };
const ALERT_STEPS = 3;

export function statusPill(run) {
  return report && run.status === "running"
    ? pill("running when saved")
    : pill(run.status, TONES[run.status]);
}

export function statusSection(runs, shown, params) {
  const notices = shown.flatMap((run) =>
    noticesOf(run).map(([tone, ...content]) =>
      notice(tone, runs.length > 1 && h("b", `${run.name}: `), content),
    ),
  );
  return [
    runs.length > 1 ? runTable(runs, shown, params) : runSummary(runs[0], params),
    notices,
    exportCard(shown, runs.length > 1),
  ];
}

/** Each is a tone, and then its content. */
function noticesOf(run) {
  const resume = [command(run.resume), " continues it."];
  const crash = "It ended without a summary, so it was killed or its machine went down. ";
  return [
    run.status === "crashed" && ["bad", run.evaluation ? withCode(EVALUATION_CRASH) : [crash, resume]],
    run.status === "stopped" &&
      !run.evaluation && ["plain", `It was stopped after ${counted(run.step, "step")}. `, resume],
    run.error && ["bad", run.error],
    ...run.faults.map((fault) => ["warn", fault]),
  ].filter(Boolean);
}

function exportCard(runs, isOverlay) {
  const advice = runs
    .filter((run) => run.export)
    .map((run) =>
      h(
        "div.advice",
        h("p", isOverlay && h("b", `${run.name}: `), run.export.reason, " ", whyNotThePeak(run)),
        run.export.command && command(run.export.command),
      ),
    );
  const title = h("h2", "Which step to use");
  return advice.length > 0 && h("section.card.export", fold("export", title, advice, !isOverlay));
}

function whyNotThePeak({ peak, best }) {
  if (!peak) return null;
  const fact = `The score peaked at ${score(peak.value)} at step ${number(peak.step)}, but`;
  if (!peak.is_kept) return `${fact} the run has no checkpoint of that step.`;
  const flaws = "collapsed, suspect, or scored before the reward or the tasks changed";
  return best.metric.startsWith("eval/")
    ? `${fact} that checkpoint isn't ranked: it is ${flaws}.`
    : `${fact} checkpoints are ranked by the mean over several steps, without any that are ${flaws}.`;
}

function forkNote({ fork }) {
  return `Forked from step ${number(fork.step)} of ${fork.parent}`;
}

function timeLeft(run) {
  return run.status === "running" && !report && run.step_seconds && run.step < run.steps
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
      run.fork && h("p.note", forkNote(run), run.fork.step > 0 && ". The shaded steps are inherited."),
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
        run.tokens_per_second != null &&
          `${short(run.tokens_per_second)} tokens/s, over ${run.rate_steps < run.step ? "the last " : ""}${counted(run.rate_steps, "step")}`,
      ),
    ),
  );
}

function runTable(runs, shown, { source }) {
  const toggle = (run) => {
    const hidden = runs.filter((other) => shown.includes(other) === (other === run));
    navigate({ hide: hidden.map((other) => other.id).join() });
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
      run.fork && h("span.note", forkNote(run)),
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
  return { run: run.id, source, evaluation, first, last: step };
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
        `examples ${run.id} ${alert.alarm}`,
        counted(examples.length, "example"),
        examples.map(example),
        isAlone,
      ),
  );
}
