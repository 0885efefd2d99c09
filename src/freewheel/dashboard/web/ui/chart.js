// A card with curves over steps. Hovering reads them, dragging zooms, and a click opens a point's episodes.

import { report } from "data/report";
import { navigate, link } from "data/route";
import { card, legend, swatch } from "ui/components";
import { cssColor, fill, h, hideTip, showTip } from "ui/dom";
import { mean, number, short, stepRange, words } from "ui/format";

export const MARK_COLORS = {
  alert: "c1",
  collapse: "bad",
  rollback: "c4",
  restart: "muted",
  stall: "bad",
  resumed: "muted",
  reward_jump: "good",
  forked: "c5",
};
const NEAR_PIXELS = 6;
const DASHES = [5, 4];
const STEP_TICKS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) =>
  [1, 2, 5].map((multiple) => multiple * 10 ** power),
);
const charts = new Map();

export function color(index) {
  return `c${index % 8}`;
}

/**
 * A chart is kept by its title, so that new data doesn't disturb the reader's cursor.
 *
 * `spec` has `title`, `span` (the first and the last step) and `series`. It may have `note`, `marks`, `format`,
 * `height`, `fromZero`, `log`, `raw`, `named` (a legend even for one series), `fixed` (no zooming), `lazy` (drawn
 * only once it is scrolled to) and `inherited` (the last step that a fork has from its parent).
 *
 * A series has `label`, `color` and `curve`. It may have `dashed`, `dots`, `noisy` (to be smoothed), `plain`
 * (nothing faint behind it), `band` (two curves) and `episodes`, the filters that find those behind it.
 */
export function chart(spec) {
  const series = spec.series.filter((series) => series.curve.steps.length);
  if (!series.length) return null;
  if (!charts.has(spec.title)) charts.set(spec.title, new Chart());
  return charts.get(spec.title).show({ format: number, height: 170, marks: [], ...spec, series });
}

/** Free the charts that have left the page, or all. */
export function freeCharts(all = false) {
  for (const [title, existing] of charts) {
    if (all || !existing.card.isConnected) {
      existing.destroy();
      charts.delete(title);
    }
  }
}

class Chart {
  constructor() {
    this.area = h("div.plot");
    this.card = h("div.chart");
    this.observer = new ResizeObserver(() => this.fit());
    this.observer.observe(this.area);
    this.visibility = new IntersectionObserver((entries) => {
      this.isInView = entries.at(-1).isIntersecting;
      this.fit();
    });
    this.visibility.observe(this.area);
  }

  show(spec) {
    this.spec = spec;
    this.lines = spec.series.flatMap((series) => linesOf(series, spec));
    this.data = uPlot.join(this.lines.map((line) => [line.steps, line.values]));
    const shape = JSON.stringify([spec.log, spec.fixed, spec.height, this.lines.map((line) => line.style)]);
    if (shape !== this.shape) this.plot = this.plot?.destroy();
    this.shape = shape;
    this.plot?.setData(this.data);
    this.area.style.height = `${spec.height}px`;
    const [only, second = spec.named] = spec.series;
    const latest = !second && h("span.latest", spec.format(only.curve.values.at(-1)));
    fill(this.card, card([spec.title, latest], spec.note, this.area, second && legend(spec.series)));
    this.card.dataset.title = spec.title;
    requestAnimationFrame(() => this.fit());
    return this.card;
  }

  fit() {
    const size = { width: this.area.clientWidth, height: this.spec.height };
    if (!size.width || this.isDestroyed || (this.spec.lazy && !this.isInView)) return;
    if (!this.plot) this.plot = new uPlot({ ...size, ...this.options() }, this.data, this.area);
    else if (size.width !== this.plot.width) this.plot.setSize(size);
  }

  destroy() {
    this.isDestroyed = true;
    this.observer.disconnect();
    this.visibility.disconnect();
    this.plot?.destroy();
  }

  options() {
    const font = `11px ${getComputedStyle(this.area).fontFamily}`;
    const axis = {
      font,
      stroke: cssColor("muted"),
      ticks: { show: false },
      grid: { stroke: cssColor("grid"), width: 1 },
    };
    const labels = (_, values) =>
      values.map((value) =>
        value == null ? "" : (this.spec.format === number ? short : this.spec.format)(value),
      );
    return {
      legend: { show: false },
      padding: [10, 16, 0, 0],
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: !this.spec.fixed, setScale: false, dist: NEAR_PIXELS },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      scales: {
        x: { time: false, range: () => this.span() },
        y: { distr: this.spec.log ? 3 : 1, range: (_, low, high) => this.range(low, high) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          gap: 4,
          space: 50,
          incrs: STEP_TICKS,
          grid: { show: false },
          values: (_, steps) => steps.map(steps.every((step) => step % 1000 === 0) ? short : number),
        },
        {
          ...axis,
          size: 52,
          gap: 6,
          space: 34,
          values: labels,
          ...(this.spec.log && { splits: (_, __, low, high) => decades(low, high), filter: (_, all) => all }),
        },
      ],
      series: [{}, ...this.lines.map(({ style }) => seriesOptions(style))],
      bands: this.lines.flatMap(({ style }, index) =>
        style.closesBand ? [{ series: [index + 1, index], fill: `${cssColor(style.color)}22` }] : [],
      ),
      hooks: {
        drawClear: [(plot) => this.shadeInherited(plot)],
        draw: [(plot) => this.drawMarks(plot)],
        setSelect: [(plot) => this.zoom(plot)],
        ready: [(plot) => this.listen(plot)],
      },
    };
  }

  span() {
    const [first, last] = this.spec.span;
    return last > first ? [first, last] : [Math.max(0, first - 1), first + 1];
  }

  range(low, high) {
    if (low == null) return this.spec.log ? [0.1, 1] : [0, 1];
    if (this.spec.log) return [10 ** Math.floor(Math.log10(low)), 10 ** Math.floor(Math.log10(high) + 1)];
    const floor = this.spec.fromZero ? Math.min(0, low) : low;
    const margin = 0.06 * (high - floor || Math.abs(high) || 16);
    return [floor >= 0 ? Math.max(0, floor - margin) : floor - margin, high + margin];
  }

  shadeInherited(plot) {
    const { ctx, bbox } = plot;
    const width = Math.min(bbox.width, plot.valToPos(this.spec.inherited ?? 0, "x", true) - bbox.left);
    if (!(width > 0)) return;
    ctx.save();
    ctx.fillStyle = cssColor("wash");
    ctx.fillRect(bbox.left, bbox.top, width, bbox.height);
    ctx.restore();
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    ctx.save();
    for (const mark of this.visibleMarks()) {
      const x = plot.valToPos(mark.step, "x", true);
      ctx.strokeStyle = ctx.fillStyle = cssColor(MARK_COLORS[mark.kind]);
      Object.assign(ctx, { lineWidth: unit, globalAlpha: this.spec.marks.length > 30 ? 0.15 : 0.55 });
      ctx.setLineDash([3 * unit, 3 * unit]);
      ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      ctx.globalAlpha = 1;
      ctx.fill(new Path2D(`M${x} ${bbox.top}l${-4 * unit} ${-7 * unit}h${8 * unit}z`));
    }
    ctx.restore();
  }

  visibleMarks() {
    const [first, last] = this.span();
    return this.spec.marks.filter(({ step }) => step >= first && step <= last);
  }

  zoom(plot) {
    const { left, width } = plot.select;
    const [first, last] = [left, left + width].map((pixel) => Math.round(plot.posToVal(pixel, "x")));
    plot.setSelect({ left: 0, width: 0 }, false);
    if (width >= NEAR_PIXELS && last > first) navigate({ first, last });
  }

  listen(plot) {
    let pressedAt = null;
    plot.over.addEventListener("mousemove", (event) => showTip(event, this.tooltip(plot, event)));
    plot.over.addEventListener("mouseleave", hideTip);
    plot.over.addEventListener(
      "mousedown",
      (event) => (pressedAt = event.button === 0 ? event.clientX : null),
    );
    plot.over.addEventListener("mouseup", (event) => {
      if (pressedAt === null || Math.abs(event.clientX - pressedAt) >= NEAR_PIXELS) return;
      const [{ series, first, last }] = this.pointsNear(plot, event).sort((a, b) => a.distance - b.distance);
      if (series.episodes) location.hash = link("episodes", { ...series.episodes, first, last });
    });
  }

  /** Each series' point that is nearest in steps. */
  pointsNear(plot, event) {
    const box = plot.over.getBoundingClientRect();
    const x = event.clientX - box.left;
    const y = event.clientY - box.top;
    const step = plot.posToVal(x, "x");
    return this.spec.series.map((series) => {
      const { steps, values, width } = series.curve;
      const index = steps.reduce(
        (best, candidate, at) => (Math.abs(candidate - step) < Math.abs(steps[best] - step) ? at : best),
        0,
      );
      const last = steps[index];
      const value = values[index];
      const distance = Math.hypot(plot.valToPos(last, "x") - x, plot.valToPos(value, "y") - y || 0);
      return { series, first: Math.max(0, last - ((last - 1 + width) % width)), last, value, distance };
    });
  }

  tooltip(plot, event) {
    const x = event.clientX - plot.over.getBoundingClientRect().left;
    const pixelsTo = (step) => Math.abs(plot.valToPos(step, "x") - x);
    const points = this.pointsNear(plot, event);
    const [nearest] = [...points].sort((a, b) => pixelsTo(a.last) - pixelsTo(b.last));
    const marks = this.visibleMarks()
      .filter(({ step }) => pixelsTo(step) < NEAR_PIXELS)
      .slice(-3);
    return [
      h("b", stepRange(nearest.first, nearest.last)),
      points.map(({ series, value, last }) =>
        h(
          "div.row",
          swatch(series.color, series.dashed),
          h("span", series.label, last !== nearest.last && ` (step ${number(last)})`),
          h("b", this.spec.format(value)),
        ),
      ),
      marks.map((mark) =>
        h(
          "p",
          h("b", { style: { color: `var(--${MARK_COLORS[mark.kind]})` } }, words(mark.kind)),
          " ",
          mark.message.slice(0, 240),
        ),
      ),
      nearest.series.episodes && h("p.note", "Click to see its episodes"),
    ];
  }
}

/** A series is drawn as up to three lines: a band's two edges or its faint raw values, and itself. */
function linesOf({ curve, color, dashed, dots, noisy, plain, band }, { raw, log }) {
  const line = (values, style, steps = curve.steps) => ({
    steps,
    values: values.map((value) => (log && !(value > 0) ? undefined : value)),
    style: { color, ...style },
  });
  const own = { width: 1.75, dashed, dots: (dots && curve.steps.length < 80) || curve.steps.length < 3 };
  const edges = band?.every((edge) => edge.steps.length)
    ? band
    : !plain && curve.low && [curve.low, curve.high].map((values) => ({ values }));
  const behind = edges
    ? edges.map((edge, index) => line(edge.values, { closesBand: index === 1 }, edge.steps))
    : [];
  if (!noisy || raw || curve.steps.length < 20) return [...behind, line(curve.values, own)];
  return [
    ...(edges || plain ? behind : [line(curve.values, { width: 1, faint: true })]),
    line(smoothed(curve.values), own),
  ];
}

/** A centred mean, taken twice. Unlike an exponential one it doesn't lag behind the marks. */
function smoothed(values) {
  const reach = Math.min(5, Math.ceil(values.length / 80));
  const pass = (all) => all.map((_, index) => mean(all.slice(Math.max(0, index - reach), index + reach + 1)));
  return pass(pass(values));
}

function seriesOptions({ color, width = 0, faint, dashed, dots }) {
  const stroke = cssColor(color) + (faint ? "59" : "");
  const points = { show: Boolean(dots), size: 6, width: 1.5, stroke, fill: cssColor("card") };
  return {
    stroke,
    width,
    points,
    spanGaps: true,
    dash: dashed ? DASHES.map((length) => length * devicePixelRatio) : undefined,
  };
}

function decades(low, high) {
  const [first, last] = [low, high].map((value) => Math.round(Math.log10(value)));
  const stride = Math.ceil((last - first) / 4);
  return Array.from({ length: Math.floor((last - first) / stride) + 1 }, (_, index) =>
    Number(`1e${last - index * stride}`),
  ).reverse();
}

/** What the charts of a view share: its span of steps, its marks and its smoothing. */
export function sharedOptions(runs, params, isOverlay = false) {
  const span = [
    Number(params.first ?? 0) || 0,
    Number(params.last) || Math.max(0, ...runs.map((run) => run.step)),
  ];
  const named = (run, mark) => (isOverlay ? { ...mark, message: `in ${run.name}: ${mark.message}` } : mark);
  return {
    span,
    fixed: Boolean(report),
    raw: Boolean(params.raw),
    inherited: runs.length === 1 ? runs[0].fork?.step : null,
    marks: runs.flatMap((run) => ownMarks(run, runs).map((mark) => named(run, mark))),
  };
}

/** Without those that a fork has from a parent which is drawn too. */
function ownMarks(run, runs) {
  if (!run.parentAmong(runs)) return run.marks;
  return run.marks.filter(
    ({ step, kind }) => step > run.fork.step || (kind === "forked" && step === run.fork.step),
  );
}
