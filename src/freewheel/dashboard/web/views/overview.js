// The first view: the runs' status, and their curves.

import { report } from "data/report";
import { link } from "data/route";
import { metricPrefix } from "data/run";
import { MARK_COLORS, chart, color, sharedOptions } from "ui/chart";
import {
  empty,
  field,
  fold,
  hint,
  legend,
  pill,
  smoothing,
  sourceChoice,
  swatch,
  table,
  zoomReset,
} from "ui/components";
import { h } from "ui/dom";
import { NONE, counted, duration, number, percent, words } from "ui/format";
import { alerts, filtersOfEvent, statusSection } from "views/status";

/** Further results of a search for metrics are drawn when they are scrolled to. */
const DRAWN_AT_ONCE = 12;
const FEW_DIFFERENCES = 6;
const CALLS_OF_METRICS = new Map([
  ["errors", "error"],
  ["faults", "fault"],
  ["invalid_calls", "invalid"],
]);

// A metric's name that begins with "*/" is taken from the chosen source, or else from all.
const SECTIONS = {
  "Policy and trainer": [
    { title: "Entropy", metrics: { "train/entropy": "entropy" } },
    {
      title: "Mismatch and drift",
      note: "KL from the engines",
      log: true,
      metrics: {
        "train/mismatch_kl": "mismatch",
        "train/drift_kl": "drift",
        "train/cache_drift_kl": "cache drift",
      },
    },
    {
      title: "Staleness",
      note: "versions",
      fromZero: true,
      metrics: { "train/staleness_mean": "mean", "train/staleness_max": "max" },
    },
    { title: "Gradient norm", fromZero: true, metrics: { "train/grad_norm": "norm" } },
    { title: "Critic's explained variance", metrics: { "train/explained_variance": "explained" } },
    { title: "Critic's loss", fromZero: true, metrics: { "train/value_loss": "loss" } },
    {
      title: "Clipped tokens",
      format: percent,
      fromZero: true,
      metrics: { "train/clip_fraction": "clipped" },
    },
    { title: "Learning rate", fromZero: true, metrics: { "train/lr": "rate" } },
  ],
  Behaviour: [
    { title: "Turns", note: "per episode", noisy: true, metrics: { "*/turns": "turns" } },
    { title: "Sampled tokens", note: "per episode", noisy: true, metrics: { "*/action_tokens": "tokens" } },
    {
      title: "Hit a limit",
      format: percent,
      fromZero: true,
      noisy: true,
      metrics: { "*/ending/max_turns": "turns", "*/ending/max_tokens": "tokens" },
    },
    {
      title: "Groups with mixed rewards",
      format: percent,
      fromZero: true,
      noisy: true,
      metrics: { "*/informative_groups": "mixed" },
    },
  ],
};

export function controls({ runs, params }) {
  return [
    sourceChoice([...new Set(runs.flatMap((run) => run.sources))], params),
    smoothing(params),
    field("Chart any metric", "metric", params, { type: "search" }),
    zoomReset(params),
    hint([!report && "Drag a chart to zoom. ", "Click a point to see its episodes."]),
  ];
}

export async function body({ runs, params }) {
  const hidden = (params.hide ?? "").split(",");
  const shown = runs.filter((run) => !hidden.includes(run.id));
  const sections = params.metric ? matches(shown, params.metric) : SECTIONS;
  const draw = await chartBuilders(shown, runs.length > 1, Object.values(sections).flat(), params);
  const headline = [draw.reward(), draw.validation()].filter(Boolean);
  const kinds = [...new Set(shown.flatMap((run) => run.marks.map((mark) => mark.kind)))];
  return [
    statusSection(runs, shown, params),
    alerts(shown, runs.length > 1),
    shown.length > 1 && differences(shown),
    headline.length
      ? h("div.grid.large", headline)
      : empty(shown.length ? "There are no rewards to show yet." : "Tick a run to show it."),
    kinds.length > 0 &&
      h("div.marks", legend(kinds.map((kind) => ({ label: words(kind), color: MARK_COLORS[kind] })))),
    Object.entries(sections).map(([title, panels]) => {
      const charts = panels.map(draw.panel).filter(Boolean);
      if (!charts.length) return params.metric && empty(`No metric matches “${params.metric}”.`);
      return [h("h3", title), h("div.grid", charts)];
    }),
    !params.metric && warmStart(shown, runs.length > 1),
    events(shown, runs.length > 1),
    runs.length === 1 && settings(runs[0]),
  ];
}

function matches(runs, text) {
  const keys = new Set(runs.flatMap((run) => Object.keys(run.latest)));
  const found = [...keys].filter((key) => key.toLowerCase().includes(text.toLowerCase()));
  const panels = found.map((key, index) => ({
    title: key,
    isSearchResult: true,
    lazy: index >= DRAWN_AT_ONCE,
    metrics: { [key]: key },
  }));
  return { [`${counted(found.length, "metric")} with “${text}”`]: panels };
}

/** Fetches the curves, and returns what draws them. With several runs, colour tells the runs apart. */
async function chartBuilders(runs, isOverlay, panels, params) {
  const { source } = params;
  const keyOf = (name) => name.replace("*/", metricPrefix(source));
  const evaluationKeys = (name) => ["", "_low", "_high"].map((end) => `eval/${name}/reward${end}`);
  const sourcesOf = (run) => (!source && !isOverlay && run.sources.length > 1 ? run.sources : []);
  const wanted = (run) => [
    ...["*/reward", ...panels.flatMap((panel) => Object.keys(panel.metrics))].map(keyOf),
    ...sourcesOf(run).map((name) => `${metricPrefix(name)}reward`),
    ...run.evaluationsOf(source).flatMap(evaluationKeys),
  ];
  const curves = await Promise.all(runs.map((run) => run.curves(wanted(run), params)));

  /** `linesOf(run, curve)` gives one run's series. */
  const draw = (spec, linesOf) => {
    const series = runs.flatMap((run, at) => {
      const lines = linesOf(run, curves[at]).filter((line) => line.curve.steps.length);
      // A fork's curve begins on its parent's, or if that isn't drawn, with the steps that it inherited.
      const from = run.parentAmong(runs) ? run.fork.step : 0;
      return lines.map((line, index) => ({
        ...line,
        curve: startingAt(from, line.curve),
        band: line.band?.map((edge) => startingAt(from, edge)),
        episodes: { run: run.id, source, ...line.episodes },
        ...(isOverlay
          ? {
              color: color(run.index),
              dashed: index > 0,
              label: lines.length > 1 ? `${run.name}: ${line.label}` : run.name,
            }
          : { color: color(index) }),
      }));
    });
    const { marks } = sharedOptions(
      runs.filter((run) => series.some((line) => line.episodes.run === run.id)),
      params,
      isOverlay,
    );
    return chart({ ...sharedOptions(runs, params), ...spec, marks, series, named: isOverlay });
  };
  return {
    reward: () =>
      draw({ title: "Training reward", height: 250 }, (run, curve) => [
        { label: source ?? "all", curve: curve(keyOf("*/reward")), noisy: true },
        ...sourcesOf(run).map((name) => ({
          label: name,
          curve: curve(`${metricPrefix(name)}reward`),
          noisy: true,
          plain: true,
          episodes: { source: name },
        })),
      ]),
    validation: () =>
      draw({ title: "Validation reward", note: "with its 95% interval", height: 250 }, (run, curve) =>
        run.evaluationsOf(source).map((name) => {
          const [own, ...band] = evaluationKeys(name).map(curve);
          return { label: name, curve: own, band, dots: true, episodes: { evaluation: name, source: null } };
        }),
      ),
    panel(panel) {
      const isShared = source && !panel.isSearchResult && !Object.keys(panel.metrics)[0].startsWith("*/");
      return draw({ ...panel, note: isShared ? "all sources" : panel.note }, (_, curve) =>
        Object.entries(panel.metrics).map(([name, label]) => ({
          label,
          curve: curve(keyOf(name)),
          noisy: panel.noisy,
          episodes: filtersOfMetric(name),
        })),
      );
    },
  };
}

/** A warm start has steps of its own, and no episodes. */
function warmStart(runs, isOverlay) {
  const series = runs.flatMap((run) =>
    ["loss", "validation_loss"]
      .map((name, index) => ({
        label: isOverlay ? `${run.name}: ${words(name)}` : words(name),
        curve: run.warm_start[name],
        color: color(isOverlay ? run.index : index),
        dashed: isOverlay && index > 0,
      }))
      .filter(({ curve }) => curve),
  );
  const span = [0, Math.max(...series.map(({ curve }) => curve.steps.at(-1)))];
  const losses = chart({
    title: "Warm start's loss",
    note: "by its own steps",
    span,
    series,
    fixed: true,
    fromZero: true,
  });
  return losses && [h("h3", "Warm start"), h("div.grid.large", losses)];
}

/** The curve from its last point at or before `step`. */
function startingAt(step, curve) {
  const start = Math.max(
    0,
    curve.steps.findLastIndex((other) => other <= step),
  );
  const cut = ([key, value]) => [key, Array.isArray(value) ? value.slice(start) : value];
  return Object.fromEntries(Object.entries(curve).map(cut));
}

/** The filters that a metric's name implies. */
function filtersOfMetric(key) {
  const [kind, name] = key.split("/");
  const scope = { eval: { evaluation: name, source: null }, source: { source: name }, tools: { tool: name } }[
    kind
  ];
  const measure = key.split("/").at(-1);
  const isDropped =
    ["schedule", "source"].includes(kind) && ["stale", "filtered", "failed"].includes(measure);
  return { ...scope, state: isDropped ? measure : null, calls: CALLS_OF_METRICS.get(measure) };
}

function formatSetting(value) {
  if (value === undefined) return NONE;
  return typeof value === "string" ? value : JSON.stringify(value);
}

function differences(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].sort();
  const differing = keys.filter(
    (key) => new Set(runs.map((run) => formatSetting(run.settings[key]))).size > 1,
  );
  const headings = ["Key", ...runs.map((run) => [swatch(color(run.index)), run.name])];
  const rows = differing.map((key) => [
    h("code", key),
    ...runs.map((run) => h("code", formatSetting(run.settings[key]))),
  ]);
  const content = rows.length ? table(headings, rows) : empty("The recipes are the same.");
  const summary = [
    h("h2", "Differences between the recipes"),
    h("span.note", `${differing.length} of ${counted(keys.length, "key")}`),
  ];
  return h("section.card.settings", fold("differences", summary, content, rows.length <= FEW_DIFFERENCES));
}

function settings(run) {
  const rows = Object.entries(run.settings).map(([key, value]) => [
    h("code", key),
    h("code", formatSetting(value)),
  ]);
  return (
    rows.length > 0 &&
    h("section.card.settings", fold("recipe", h("h2", "Recipe"), table(["Key", "Value"], rows)))
  );
}

function events(runs, isOverlay) {
  const all = runs.flatMap((run) =>
    run.events
      .map((event) => ({ ...event, run, href: link("episodes", filtersOfEvent(run, event)) }))
      .reverse(),
  );
  const tones = {
    alert: "warn",
    collapse: "bad",
    failed: "bad",
    stall: "bad",
    finished: "good",
    recovered: "good",
    rollback: "accent",
  };
  const rows = all.map(({ run, href, step, time, kind, message }) => [
    ...(isOverlay ? [h("span.line.unbroken", swatch(color(run.index)), run.name)] : []),
    h("a", { href }, number(step)),
    h("span.unbroken", duration(time)),
    pill(words(kind), Object.hasOwn(tones, kind) ? tones[kind] : "plain"),
    message,
  ]);
  const headings = [...(isOverlay ? ["Run"] : []), ">Step", ">Time", "Kind", "Message"];
  const summary = [h("h2", "Events"), h("span.note", "newest first")];
  return rows.length > 0 && h("section.card.events", fold("events", summary, table(headings, rows), true));
}
