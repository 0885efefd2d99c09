// How each tool is used, how it fails, how long it takes, and what goes unused.

import { link } from "data/route";
import { chart, color, sharedOptions } from "ui/chart";
import { card, empty, fold, hint, meter, pill, smoothing, swatch, table, zoomReset } from "ui/components";
import { h } from "ui/dom";
import { NONE, counted, duration, number, percent, score } from "ui/format";

const CHARTED = 8;
const RECENT_STEPS = 20;
const NAMED = 24;

export function controls({ params }) {
  return [
    smoothing(params),
    zoomReset(params),
    hint("Click a tool, its errors or a point to see the episodes."),
  ];
}

export async function body({ run, params }) {
  const { first, last } = params;
  const { tools, sources } = await run.request("tools", { first, last });
  const totals = tools.length
    ? card("Tools", "totals over the steps shown, with dropped episodes", toolTable(run, tools, params))
    : empty(
        run.step ? "This run's sources have no tools." : "No step is done yet, so no call has been counted.",
      );
  const charts = await toolCharts(run, tools.filter((tool) => tool.calls).slice(0, CHARTED), params);
  return [
    totals,
    run.step > 0 && malformed(run, params),
    h("div.grid.large", charts.slice(0, 2)),
    h("div.grid.fitted", charts.slice(2)),
    h("div.grid.fitted", tools.length > 0 && idleTools(run, tools, sources), sources.map(resources)),
  ];
}

/** The pool of added tools is no name that an episode called. */
function filterOf(tool) {
  return tool.is_pool ? null : tool.name;
}

/** A call that can't be parsed, or that names no real tool, is in no tool's row. */
function malformed(run, { first, last }) {
  const href = link("episodes", { run: run.id, calls: "invalid", first, last });
  return h("p.malformed", h("a", { href }, "Episodes with a malformed call →"));
}

function toolTable(run, tools, { first, last }) {
  const toProblems = (tool, calls, content) =>
    h("a", { href: link("episodes", { run: run.id, tool: filterOf(tool), calls, first, last }) }, content);
  const errorShare = (tool) => (tool.calls ? percent(tool.errors / tool.calls) : NONE);
  const rows = tools.map((tool, index) => [
    h(
      "a.line",
      { href: link("episodes", { run: run.id, tool: filterOf(tool), first, last }) },
      swatch(tool.calls && index < CHARTED ? color(index) : "grid"),
      tool.is_pool ? "Other added tools" : h("code", tool.name),
    ),
    number(tool.calls),
    h("span.line", meter(tool.episode_share), percent(tool.episode_share)),
    tool.errors ? toProblems(tool, "error", errorShare(tool)) : errorShare(tool),
    tool.faults ? toProblems(tool, "fault", pill(number(tool.faults), "bad")) : "0",
    number(tool.retries),
    duration(tool.seconds_p50),
    duration(tool.seconds_p99),
    score(tool.reward_with),
    score(tool.reward_without),
  ]);
  return table(
    [
      "Tool",
      ">Calls",
      "Episodes that call it",
      ">Errors",
      ">Faults",
      ">Retries",
      ">Median",
      ">Worst p99",
      ">Reward with",
      ">Without",
    ],
    rows,
  );
}

async function toolCharts(run, tools, params) {
  const names = ["calls", "episode_share", "errors", "faults", "seconds_p50", "seconds_p99"];
  const curve = await run.curves(
    tools.flatMap((tool) => names.map((name) => `tools/${tool.name}/${name}`)),
    params,
  );
  const draw = (spec, curveOf) => {
    const series = tools.map(({ name }, index) => ({
      label: name,
      color: color(index),
      curve: curveOf((metric) => curve(`tools/${name}/${metric}`)),
      noisy: spec.noisy,
      plain: true,
      episodes: { run: run.id, tool: filterOf(tools[index]), calls: spec.calls },
    }));
    return chart({ ...sharedOptions([run], params), height: 200, fromZero: true, ...spec, series });
  };
  return [
    draw({ title: "Calls", note: "per step", noisy: true }, (metric) => metric("calls")),
    draw({ title: "Episodes that call it", format: percent, noisy: true }, (metric) =>
      metric("episode_share"),
    ),
    draw({ title: "Errors and faults", note: "of its calls", format: percent, calls: "any" }, (metric) =>
      failureRate(metric("calls"), metric("errors"), metric("faults")),
    ),
    draw({ title: "Median latency", noisy: true, format: duration, log: true }, (metric) =>
      metric("seconds_p50"),
    ),
    draw({ title: "Slowest calls", note: "99th percentile", format: duration, log: true }, (metric) =>
      metric("seconds_p99"),
    ),
  ];
}

function failureRate(calls, errors, faults) {
  const called = [...calls.steps.keys()].filter((index) => calls.values[index]);
  const values = called.map((index) => (errors.values[index] + faults.values[index]) / calls.values[index]);
  return { width: calls.width, steps: called.map((index) => calls.steps[index]), values };
}

function idleTools(run, tools, sources) {
  // A tool that only some tasks add is not expected in every step.
  const added = new Set(sources.flatMap((source) => source.added_tools));
  const idle = tools
    .filter((tool) => !added.has(tool.name))
    .filter((tool) => tool.last_called == null || tool.last_called <= run.step - RECENT_STEPS);
  const rows = idle.map((tool) => [
    h("code", tool.name),
    tool.last_called == null ? "never called" : `last called at step ${number(tool.last_called)}`,
  ]);
  for (const source of sources) {
    const never = Object.keys(source.tools).filter(
      (name) => !source.tools[name] && !idle.some((tool) => tool.name === name),
    );
    rows.push(...never.map((name) => [h("code", name), `never called in ${source.name}`]));
  }
  return card(
    "Unused tools",
    null,
    rows.length
      ? table(["Tool", "Use"], rows)
      : empty(`Every tool was called in the last ${RECENT_STEPS} steps.`),
  );
}

function resources({ name, resources: count, untouched, untouched_count: unused, touched }) {
  if (!count) return null;
  const names = (some) =>
    h(
      "div.names",
      some.map((file) => h("code", file)),
    );
  const rest = unused > untouched.length && h("p.note", "usage.json has them all.");
  const rows = touched.map(([file, times]) => [h("code", file), meter(times / touched[0][1]), number(times)]);
  return card(
    `Unused files of ${name}`,
    `${number(unused)} of ${number(count)} never touched`,
    names(untouched.slice(0, NAMED)),
    unused > NAMED &&
      fold(`untouched ${name}`, `${number(unused - NAMED)} more`, [names(untouched.slice(NAMED)), rest]),
    rows.length > 0 &&
      fold(
        `touched ${name}`,
        `The ${counted(rows.length, "file")} touched most`,
        table(["File", "", ">Touches"], rows),
        !unused,
      ),
  );
}
