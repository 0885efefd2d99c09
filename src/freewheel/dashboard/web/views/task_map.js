// Tasks by steps: how often each passed, and when it first did.

import { report } from "data/report";
import { linkWith, navigate, link } from "data/route";
import { card, empty, legend } from "ui/components";
import { canvas, cssColor, h, hideTip, printable, showTip } from "ui/dom";
import { counted, number, percent, stepRange, ticks } from "ui/format";

const AXIS = 22;
const LABELS = 120;

export async function taskMap(run, { source, first, last, top, bottom }) {
  const map = await run.request("map", { source, first, last, top, bottom });
  const title = "Tasks, in the order they were first solved";
  const nothing =
    "No task has been scored yet, or the recipe has to say what counts as solved: see reward.solved.";
  if (!map.rows.length) return card(title, null, empty(nothing));
  const rowHeight = Math.max(4, Math.min(20, Math.floor(480 / map.rows.length)));
  const element = canvas(title, map.rows.length * rowHeight + AXIS, (context, width) =>
    paint(context, width, map, rowHeight),
  );
  const cellAt = (event) => {
    const left = margin(element.clientWidth, rowHeight);
    const index = Math.floor(event.offsetY / rowHeight);
    const row = map.rows[index];
    const column = Math.floor(
      ((event.offsetX - left) / (element.clientWidth - left)) * map.rows[0].episodes.length,
    );
    return row && { row, index, column };
  };
  element.addEventListener("mousemove", (event) =>
    cellAt(event) ? showTip(event, tooltip(map, cellAt(event))) : hideTip(),
  );
  element.addEventListener("mouseleave", hideTip);
  element.addEventListener("click", (event) => cellAt(event) && openCell(run, map, cellAt(event)));
  const note = [
    `${number(map.solved)} of ${counted(map.tasks, "task")} solved`,
    " · from trained and filtered episodes",
    map.height > 1 && ` · a row is ${map.height} tasks`,
    bottom && [" · ", h("a", { href: linkWith({ top: null, bottom: null }) }, "show all tasks")],
  ];
  const key = [
    ["none passed", "missed"],
    ["some passed", "mixed"],
    ["all passed", "passed"],
    ["first solved", "text"],
    ["pale: not played since", "grid"],
  ];
  return h(
    "div.taskmap",
    card(title, note, element, legend(key.map(([label, color]) => ({ label, color })))),
  );
}

/** Names are written only where there is room for them. */
function margin(width, rowHeight) {
  return rowHeight >= 12 && width > 4 * LABELS ? LABELS : 0;
}

function paint(context, width, map, rowHeight) {
  const left = margin(width, rowHeight);
  const columns = map.rows[0].episodes.length;
  const cell = (width - left) / columns;
  const x = (step) => left + ((step - map.first) / map.width) * cell;
  const [missed, mixed, passed, grid, text, muted] = [
    "missed",
    "mixed",
    "passed",
    "wash",
    "text",
    "muted",
  ].map(cssColor);
  const gap = rowHeight > 5 ? 1 : 0;
  context.textBaseline = "middle";
  for (const [index, row] of map.rows.entries()) {
    const y = index * rowHeight;
    let last = null;
    for (const [column, played] of row.episodes.entries()) {
      const share = row.passes[column] / played;
      if (played) last = share < 0.5 ? blend(missed, mixed, 2 * share) : blend(mixed, passed, 2 * share - 1);
      // Until it is played again, a task keeps a pale trace of how it last did.
      Object.assign(context, { fillStyle: last ?? grid, globalAlpha: played || !last ? 1 : 0.28 });
      const [from, to] = [column, column + 1].map((edge) => Math.round(left + edge * cell));
      context.fillRect(from, y, to - from, rowHeight - gap);
    }
    Object.assign(context, { fillStyle: text, globalAlpha: 1 });
    if (row.solved_at >= map.first && row.solved_at <= map.last)
      context.fillRect(Math.round(x(row.solved_at)), y, 2, rowHeight);
    context.fillStyle = muted;
    if (left)
      context.fillText(
        printable(row.tasks > 1 ? counted(row.tasks, "task") : row.task).slice(0, 16),
        0,
        y + rowHeight / 2,
        left - 8,
      );
  }
  for (const step of ticks(map.first, map.last, Math.max(3, (width - left) / 110), 1)) {
    context.textAlign = x(step + 0.5) > width - 30 ? "right" : "center";
    context.fillText(
      number(step),
      Math.min(width, x(step + 0.5)),
      map.rows.length * rowHeight + AXIS / 2 + 2,
    );
  }
}

function blend(from, to, share) {
  const channel = (color, at) => parseInt(color.slice(at, at + 2), 16);
  return `rgb(${[1, 3, 5].map((at) => Math.round(channel(from, at) + share * (channel(to, at) - channel(from, at))))})`;
}

function stepsOf(map, column) {
  const first = map.first + column * map.width;
  return { first, last: Math.min(map.last, first + map.width - 1) };
}

function tooltip(map, { row, column }) {
  const played = row.episodes[column];
  const { first, last } = stepsOf(map, column);
  const solved = row.solved_at == null ? "never solved" : `first solved at step ${number(row.solved_at)}`;
  return [
    h("b", row.tasks > 1 ? counted(row.tasks, "task") : `Task ${row.task} of ${row.source}`),
    h("p", row.tasks > 1 ? `The median task was ${solved}.` : `It was ${solved}.`),
    played > 0 &&
      h(
        "div.row",
        h("span", stepRange(first, last)),
        h(
          "b",
          `${number(row.passes[column])} of ${number(played)} passed (${percent(row.passes[column] / played)})`,
        ),
      ),
    !report && h("p.note", row.tasks > 1 ? "Click to show each task" : "Click to see its episodes"),
  ];
}

function openCell(run, map, { row, index, column }) {
  const top = map.top + index * map.height;
  if (row.tasks > 1) return report || navigate({ top, bottom: top + row.tasks });
  const steps = row.episodes[column] ? { ...stepsOf(map, column), counted: 1 } : { tab: "task" };
  location.hash = link("episodes", { run: run.id, source: row.source, task: row.task, ...steps });
}
