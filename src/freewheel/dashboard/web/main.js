// Shows the view that the address names, and draws it again when a run changes.

import { request, catchQueryError } from "data/api";
import { report } from "data/report";
import { currentRoute, link } from "data/route";
import { Run } from "data/run";
import { freeCharts } from "ui/chart";
import { choice, notice, withCode } from "ui/components";
import { fill, h, hideTip, printable } from "ui/dom";
import * as compare from "views/compare";
import * as devices from "views/devices";
import * as episodes from "views/episodes/list";
import * as overview from "views/overview";
import * as rewards from "views/rewards";
import { statusPill } from "views/status";
import * as tools from "views/tools";

const VIEWS = { overview, episodes, tools, rewards, devices, compare };
const OF_ALL_RUNS = ["overview", "compare"];
const POLL_SECONDS = 2;
const views = document.getElementById("views");
const corner = document.getElementById("corner");
const connection = document.getElementById("connection");
const controls = document.getElementById("controls");
const viewElement = document.getElementById("view");
const darkSystem = matchMedia("(prefers-color-scheme: dark)");

let runs = [];
let changeMarkers = [];
let drawing = Promise.resolve();
let waiting = 0;
let isPressed = false;
const scrolled = new Map();

/** Reloads the runs that have changed. Returns whether the open view has to be drawn again. */
async function refreshRuns() {
  const before = changeMarkers;
  const now = await request("changes");
  const hasChanged = (index, kind) => !before[index] || before[index][kind] !== now[index][kind];
  runs = await Promise.all(
    now.map(async (_, index) =>
      hasChanged(index, "logs") ? new Run(index, await request("run", { run: index })) : runs[index],
    ),
  );
  changeMarkers = now;
  const { name, run } = currentState();
  return (OF_ALL_RUNS.includes(name) ? runs : [run]).some(
    ({ index }) => hasChanged(index, "logs") || (name === "devices" && hasChanged(index, "spans")),
  );
}

function currentState(isRefresh) {
  const { view, params } = currentRoute();
  const run = runs[Number(params.run)] ?? runs[0];
  if (view === "episodes" && run?.evaluation) params.evaluation ??= run.evaluations[0]; // it has no others
  return {
    name: Object.hasOwn(VIEWS, view) ? view : "overview",
    runs,
    run,
    params,
    isRefresh,
  };
}

/** One at a time, since charts are reused between drawings. Of several that wait, only the last is drawn. */
function draw(isRefresh = false) {
  if (isRefresh && waiting) return drawing;
  if (!isRefresh) delete document.body.dataset.shown;
  waiting += 1;
  const drawIfLast = async () => {
    waiting -= 1;
    if (!waiting) await drawView(currentState(isRefresh), location.hash);
  };
  drawing = drawing.then(drawIfLast).catch(reportError);
  return drawing;
}

async function drawView(state, address) {
  drawHeader(state);
  drawControls(state);
  const content = await catchQueryError(
    () => VIEWS[state.name].body(state),
    (message) => notice("bad", message),
  );
  if (content !== viewElement.firstChild) fill(viewElement, content);
  if (state.name !== viewElement.className) scrollTo(0, 0);
  viewElement.className = state.name;
  if (!state.isRefresh) {
    scrolled.clear();
    hideTip();
  }
  for (const [index, place] of scrolled) viewElement.querySelectorAll(".scroller")[index]?.scrollTo(...place);
  freeCharts();
  // Charts are drawn once they know their size, which is a frame later.
  requestAnimationFrame(() =>
    setTimeout(() => address === location.hash && (document.body.dataset.shown = address)),
  );
}

function drawHeader({ name, run, params, isRefresh }) {
  const title = (text) => text[0].toUpperCase() + text.slice(1);
  document.title = printable(
    `${OF_ALL_RUNS.includes(name) && runs.length > 1 ? `${runs.length} runs` : run.name} · ${title(name)} · Freewheel`,
  );
  if (isRefresh && corner.querySelector("select:focus")) return;
  const kept = { run: params.run, source: params.source };
  fill(
    views,
    Object.keys(VIEWS).map((view) =>
      h("a", { href: link(view, kept), "aria-current": view === name && "page" }, title(view)),
    ),
  );
  const picker = choice(
    "Run",
    "run",
    runs.map((other) => [other.index, other.name]),
    { run: String(run.index) },
    { episode: null, source: null, top: null, bottom: null },
  );
  fill(
    corner,
    !OF_ALL_RUNS.includes(name) && [runs.length > 1 ? picker : h("b", run.name), statusPill(run)],
    report &&
      h(
        "span.note.saved",
        `saved ${new Date(report.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`,
      ),
    h("button.theme", {
      onclick: switchTheme,
      "aria-label": "Switch between light and dark",
      title: "Light or dark",
    }),
  );
}

function drawControls(state) {
  const focused = controls.contains(document.activeElement) && document.activeElement.name;
  if (state.isRefresh && focused) return;
  fill(controls, VIEWS[state.name].controls(state));
  if (focused) controls.querySelector(`[name="${focused}"]`)?.focus();
}

async function poll() {
  // A hidden tab doesn't poll, and nothing is redrawn during a drag or while text is selected.
  const isFirst = !runs.length;
  if (isFirst || !(document.hidden || isPressed || !getSelection().isCollapsed)) {
    const needsRedraw = await catchQueryError(
      refreshRuns,
      (message) => void fill(connection, notice("bad", withCode(message))),
    );
    if (needsRedraw !== undefined) fill(connection);
    if (needsRedraw) await draw(!isFirst);
  }
  if (!report) setTimeout(poll, 1000 * POLL_SECONDS);
}

function rememberScroll({ target }) {
  const index = [...viewElement.querySelectorAll(".scroller")].indexOf(target);
  if (index >= 0) scrolled.set(index, [target.scrollLeft, target.scrollTop]);
}

function applyTheme() {
  let chosen = document.documentElement.dataset.chosen;
  try {
    chosen ??= localStorage.getItem("freewheel-theme");
  } catch {} // storage may be forbidden, and the system's theme then serves
  document.documentElement.dataset.theme = chosen ?? (darkSystem.matches ? "dark" : "light");
  freeCharts(true);
  if (runs.length) draw();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  dataset.chosen = dataset.theme === "dark" ? "light" : "dark";
  try {
    localStorage.setItem("freewheel-theme", dataset.chosen);
  } catch {} // then it lasts only as long as the page
  applyTheme();
}

darkSystem.addEventListener("change", applyTheme);
addEventListener("hashchange", () => runs.length && draw());
addEventListener(
  "pointerdown",
  (event) => (isPressed = event.button === 0 && viewElement.contains(event.target)),
);
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressed = false));
viewElement.addEventListener("scroll", rememberScroll, true);
applyTheme();
poll();
