// What each worker does with its time, how full the buffer is, and what holds the run back.

import { report } from "data/report";
import { navigate } from "data/route";
import { chart, color, sharedOptions } from "ui/chart";
import { card, empty, hint, legend, segments, swatch, table, zoomReset } from "ui/components";
import { canvas, cssColor, h, hideTip, showTip } from "ui/dom";
import { duration, number, percent, stepRange } from "ui/format";

const RECENT_STEPS = 20;
const LANE = 34;
const GAP = 10;
const AXIS = 24;
const COLORS = {
  generating: "c0",
  training: "c2",
  syncing: "c1",
  colocated: "c4",
  switching: "c5",
  checkpointing: "c3",
  playing: "c6",
  idle: "wash",
};
const BOTTLENECKS = {
  generation: "Generation is the bottleneck: the trainer waits for episodes.",
  training: "Training is the bottleneck: episodes come faster than the trainer takes them.",
  environment: "The environment is the bottleneck.",
  controller: "The controller is the bottleneck.",
  "rollout workers": "The rollout workers are the bottleneck.",
  checkpointing: "Checkpointing is the bottleneck.",
  unclear: "There is no clear bottleneck.",
  "taking turns": "Generation and training take turns, so each leaves the other idle.",
};

export function controls({ params }) {
  const isZoomed = Boolean(params.first || params.last);
  const unzoomed = { first: null, last: null };
  return [
    segments([
      [`Last ${RECENT_STEPS} steps`, { ...unzoomed, whole: null }, !params.whole && !isZoomed],
      ["Whole run", { ...unzoomed, whole: 1 }, params.whole && !isZoomed],
    ]),
    zoomReset(params),
    !report && hint("Drag the timeline or a chart to zoom."),
  ];
}

export async function body({ run, params }) {
  const recent = params.whole || params.last ? 0 : Math.max(0, run.step - RECENT_STEPS + 1);
  const steps = { first: params.first ?? recent, last: params.last };
  const lines = {
    "Buffer depth": { "schedule/waiting": "finished and waiting", "schedule/running": "running" },
    "Step time": {
      "time/wait": "waiting for a batch",
      "time/teacher": "waiting for the teacher",
      "time/train": "training",
      "time/publish": "weight sync",
    },
    "Sampled tokens per second": { "engine/tokens_per_second": "tokens" },
    "Dropped episodes": {
      "schedule/stale": "stale",
      "schedule/filtered": "filtered",
      "schedule/failed": "failed",
    },
  };
  const [usage, curve] = await Promise.all([
    run.request("devices", steps),
    run.curves(Object.values(lines).flatMap(Object.keys), steps),
  ]);
  const extras = {
    "Buffer depth": {
      note: `episodes at the end of a step; batch size ${run.settings["trainer.batch_size"] ?? "unknown"}`,
    },
    "Step time": { format: duration },
  };
  const charts = Object.entries(lines).map(([title, metrics]) => {
    const series = Object.entries(metrics).map(([key, label], index) => ({
      label,
      color: color(index),
      curve: curve(key),
      episodes: { run: run.id, state: title === "Dropped episodes" ? label : null },
    }));
    return chart({ ...sharedOptions([run], steps), title, fromZero: true, series, ...extras[title] });
  });
  const workers = usage.workers.map(withColocation);
  return [
    bottleneckCard(usage),
    workers.length
      ? [timeline(usage, workers), shares(workers)]
      : empty("No worker has reported any work in these steps."),
    h("div.grid.large", charts),
  ];
}

/** Generation on a trainer's device is shown apart from generation on engines. */
function withColocation(worker) {
  const rename = (byActivity) =>
    Object.fromEntries(
      Object.entries(byActivity).map(([name, value]) => [
        name === "generating" && worker.name.startsWith("trainer") ? "colocated" : name,
        value,
      ]),
    );
  return { ...worker, shares: rename(worker.shares), slices: rename(worker.slices) };
}

function colorOf(activity) {
  return Object.hasOwn(COLORS, activity) ? COLORS[activity] : "c7";
}

function activitiesOf(workers) {
  const seen = new Set(workers.flatMap((worker) => Object.keys(worker.slices)));
  return [...new Set([...Object.keys(COLORS).filter((name) => seen.has(name)), ...seen, "idle"])];
}

function bottleneckCard({ bottleneck }) {
  if (!bottleneck) return null;
  return h(
    "section.card.bottleneck",
    h("h1", BOTTLENECKS[bottleneck.name] ?? `The bottleneck: ${bottleneck.name}.`),
    h("p.note", bottleneck.advice),
  );
}

function timeline({ start, end, steps, left_out: leftOut }, workers) {
  const height = workers.length * (LANE + GAP) + AXIS;
  const element = canvas("What each worker did when", height, (context, width) => {
    const x = (time) => ((time - start) / (end - start)) * width;
    for (const [lane, worker] of workers.entries()) paintLane(context, width, lane * (LANE + GAP), worker);
    Object.assign(context, { fillStyle: cssColor("muted"), textAlign: "right" });
    let written = -Infinity;
    for (const [step, time] of [...steps].reverse()) {
      if (Math.abs(x(time) - written) < 56 || x(time) < 30) continue;
      written = x(time);
      context.fillRect(Math.min(width - 1, Math.round(written)), height - AXIS - GAP + 2, 1, 18);
      context.fillText(number(step), written - 4, height - AXIS + 10);
    }
  });
  const shareAt = (event) => Math.min(1, Math.max(0, event.offsetX / element.clientWidth));
  const stepAt = (share) =>
    (steps.find(([, time]) => time >= start + share * (end - start)) ?? steps.at(-1))?.[0];
  const selection = h("div.selection", { hidden: true });
  let pressedAt = null;
  const release = () => {
    pressedAt = null;
    selection.hidden = true;
    hideTip();
  };
  element.addEventListener(
    "mousedown",
    (event) => (pressedAt = report || !steps.length ? null : shareAt(event)),
  );
  element.addEventListener("mouseleave", release);
  element.addEventListener("mouseup", (event) => {
    const [first, last] = [pressedAt, shareAt(event)].map(stepAt).sort((a, b) => a - b);
    if (pressedAt !== null) navigate({ first, last });
    release();
  });
  element.addEventListener("mousemove", (event) => {
    const share = shareAt(event);
    const worker = workers[Math.floor(event.offsetY / (LANE + GAP))];
    selection.hidden = pressedAt === null;
    Object.assign(selection.style, {
      left: `${100 * Math.min(pressedAt, share)}%`,
      width: `${100 * Math.abs(share - pressedAt)}%`,
    });
    if (worker) showTip(event, tooltip(worker, share, stepAt(share)));
    else hideTip();
  });
  const note = [
    steps.length > 0 && `${stepRange(steps[0][0], steps.at(-1)[0])}, in `,
    duration(end - start),
    leftOut > Math.max(1, (end - start) / 100) &&
      `, without ${duration(leftOut)} in which it wasn't training`,
  ];
  const lanes = h(
    "div.lanes",
    h(
      "div.workers",
      workers.map((worker) => h("span", worker.name)),
      h("span.note", "step ends"),
    ),
    h("div.track", element, selection),
  );
  return card(
    "Timeline",
    note,
    lanes,
    legend(activitiesOf(workers).map((label) => ({ label, color: colorOf(label) }))),
  );
}

/** A slice of time is a column, filled from below by each activity's share of it. */
function paintLane(context, width, top, worker) {
  context.fillStyle = cssColor("wash");
  context.fillRect(0, top, width, LANE);
  const columns = Math.floor(width);
  const filled = new Array(columns).fill(0);
  for (const activity of activitiesOf([worker]).slice(0, -1)) {
    const slices = worker.slices[activity];
    const slicesPerColumn = slices.length / columns;
    context.fillStyle = cssColor(colorOf(activity));
    for (let column = 0; column < columns; column++) {
      const covered = slices.slice(
        Math.floor(column * slicesPerColumn),
        Math.max(Math.floor(column * slicesPerColumn) + 1, Math.floor((column + 1) * slicesPerColumn)),
      );
      const barHeight = Math.min(
        LANE - filled[column],
        (LANE * covered.reduce((sum, share) => sum + share, 0)) / covered.length / 100,
      );
      filled[column] += barHeight;
      if (barHeight) context.fillRect(column, top + LANE - filled[column], 1, barHeight);
    }
  }
}

function tooltip(worker, share, step) {
  const busy = Object.entries(worker.slices).map(([name, slices]) => [
    name,
    slices[Math.min(slices.length - 1, Math.floor(share * slices.length))],
  ]);
  const all = [...busy, ["idle", 100 - busy.reduce((sum, [, value]) => sum + value, 0)]].filter(
    ([, value]) => value > 0,
  );
  return [
    h("b", worker.name, step != null && `, step ${number(step)}`),
    all.map(([name, value]) =>
      h("div.row", swatch(colorOf(name)), h("span", name), h("b", percent(value / 100))),
    ),
  ];
}

function shares(workers) {
  const activities = activitiesOf(workers);
  const bar = (worker) =>
    h(
      "span.meter.stacked",
      activities.map((name) =>
        h("i", {
          style: { width: `${100 * (worker.shares[name] ?? 0)}%`, background: `var(--${colorOf(name)})` },
        }),
      ),
    );
  const rows = workers.map((worker) => [
    h("b.unbroken", worker.name),
    bar(worker),
    ...activities.map((name) => percent(worker.shares[name] || null)),
  ]);
  return h(
    "section.card",
    table(
      [
        "Worker",
        "Share of that time",
        ...activities.map((name) => `>${name[0].toUpperCase()}${name.slice(1)}`),
      ],
      rows,
    ),
  );
}
