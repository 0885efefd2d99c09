// Shows the view that the address names, and draws it again when a run changes.

import { catchQueryError, request, unanswered } from "data/api";
import { report } from "data/report";
import { amendAddress, currentRoute, link } from "data/route";
import { Run } from "data/run";
import { freeCharts } from "ui/chart";
import { choice, empty, notice, withCode } from "ui/components";
import { fill, h, hideTip, printable } from "ui/dom";
import * as compare from "views/compare";
import { counted } from "ui/format";
import { fillAroundFocus, rememberSelection } from "ui/redraw";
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
let changeMarkers = new Map();
let unansweredAtLastDraw = 0;
let drawing = Promise.resolve();
let waiting = 0;
/** Pending while a mouse button is held, since a redraw would end the drag or swallow the click. */
let released = Promise.resolve();
let release = () => {};
const scrolled = new Map();

/** Reloads the runs that have changed. Returns whether the open view has to be drawn again. */
async function refreshRuns() {
  const before = changeMarkers;
  const now = new Map((await request("changes")).map((markers) => [markers.id, markers]));
  const hasChanged = (id, kind) => !before.has(id) || before.get(id)[kind] !== now.get(id)[kind];
  const isSameList = String([...before.keys()]) === String([...now.keys()]);
  runs = await Promise.all(
    [...now.keys()].map(async (id, index) =>
      hasChanged(id, "logs") || !isSameList ? new Run(index, await request("run", { run: id })) : runs[index],
    ),
  );
  changeMarkers = now;
  const { name, run } = currentState();
  const affects = ({ id }) => hasChanged(id, "logs") || (name === "devices" && hasChanged(id, "spans"));
  return !isSameList || (OF_ALL_RUNS.includes(name) ? runs : [run].filter(Boolean)).some(affects);
}

/** Its `run` is undefined if the address names one that isn't shown. */
function currentState(isRefresh) {
  const { view, params } = currentRoute();
  const run = params.run ? runs.find(({ id }) => id === params.run) : runs[0];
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
    await released;
    waiting -= 1;
    if (waiting) return;
    const state = currentState(isRefresh);
    // An address that names no run would mean another one after a restart with the runs in another order.
    if (!OF_ALL_RUNS.includes(state.name) && !state.params.run) amendAddress({ run: state.run.id });
    await drawView(currentState(isRefresh), location.hash);
  };
  drawing = drawing.then(drawIfLast).catch(reportError);
  return drawing;
}

async function drawView(state, address) {
  const view = viewOf(state);
  const wasCutOff = unanswered > unansweredAtLastDraw;
  unansweredAtLastDraw = unanswered;
  drawHeader(state);
  fillAroundFocus(controls, view.controls(state));
  // Charts are reused, and leave the page as soon as the new view takes them.
  const selectAgain = rememberSelection(viewElement);
  const content = await catchQueryError(
    () => view.body({ ...state, wasCutOff }),
    (message) => notice("bad", withCode(message)),
  );
  if (content !== viewElement.firstChild) {
    const selectLatestAgain = getSelection().isCollapsed ? selectAgain : rememberSelection(viewElement);
    fill(viewElement, content);
    if (state.isRefresh) selectLatestAgain();
  }
  if (state.name !== viewElement.className) scrollTo(0, 0);
  viewElement.className = state.name;
  if (!state.isRefresh) {
    scrolled.clear();
    hideTip();
  }
  for (const [index, place] of scrolled) viewElement.querySelectorAll(".scroller")[index]?.scrollTo(...place);
  view.afterDraw?.();
  freeCharts();
  // Charts are drawn once they know their size, which is a frame later.
  requestAnimationFrame(() =>
    setTimeout(() => address === location.hash && (document.body.dataset.shown = address)),
  );
}

function viewOf({ name, run }) {
  if (OF_ALL_RUNS.includes(name)) return VIEWS[name];
  if (!run) return missingRun;
  return run.evaluation && name !== "episodes" ? noTraining : VIEWS[name];
}

const noTraining = {
  controls: () => [],
  body: ({ run }) => empty(`${run.name} is an evaluation, and has no training steps to show here.`),
};

const missingRun = {
  controls: () => [],
  body: ({ name, params }) =>
    notice(
      "bad",
      `This address is of the run ${params.run}, which this dashboard wasn't started with. It shows `,
      runs.map((run, index) => [index > 0 && ", ", h("a", { href: link(name, { run: run.id }) }, run.name)]),
      ".",
    ),
};

function drawHeader({ name, run, params, isRefresh }) {
  const title = (text) => text[0].toUpperCase() + text.slice(1);
  document.title = printable(
    `${!run || (OF_ALL_RUNS.includes(name) && runs.length > 1) ? counted(runs.length, "run") : run.name} · ${title(name)} · Freewheel`,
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
    runs.map((other) => [other.id, other.name]),
    { run: run?.id ?? params.run },
    { episode: null, source: null, top: null, bottom: null },
  );
  fill(
    corner,
    !OF_ALL_RUNS.includes(name) && run && [runs.length > 1 ? picker : h("b", run.name), statusPill(run)],
    h("button.theme", {
      onclick: switchTheme,
      "aria-label": "Switch between light and dark",
      title: "Light or dark",
    }),
  );
}

function drawReportNotice() {
  const time = new Date(report.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  fill(connection, notice("accent", h("b", "Saved report"), ` of ${time}. It doesn't update.`));
}

async function poll() {
  if (!runs.length || !document.hidden) await refresh().catch(reportError);
  if (!report) setTimeout(poll, 1000 * POLL_SECONDS);
}

async function refresh() {
  const isFirst = !runs.length;
  const needsRedraw = await catchQueryError(
    refreshRuns,
    (message) => void fill(connection, notice("bad", withCode(message))),
  );
  if (needsRedraw === undefined) return;
  if (!report) fill(connection);
  if (needsRedraw || unanswered > unansweredAtLastDraw) await draw(!isFirst);
}

function holdDrawing(event) {
  // A list that opens takes the release for itself.
  if (event.button !== 0 || event.target.matches("select")) return;
  release();
  released = new Promise((resolve) => (release = resolve));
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
addEventListener("pointerdown", holdDrawing);
// Not at once, so that the click comes first. A move with no button held makes up for a release that was missed.
for (const name of ["pointerup", "pointercancel", "blur", "pointermove"])
  addEventListener(name, (event) => event.buttons || setTimeout(release));
viewElement.addEventListener("scroll", rememberScroll, true);
if (report) drawReportNotice();
applyTheme();
poll();
