// What the page knows of one run.

import { request } from "data/api";

const NO_CURVE = { width: 1, steps: [], values: [] };
/** Few enough for the address of one request. */
const KEYS_PER_REQUEST = 100;

export class Run {
  constructor(index, about) {
    Object.assign(this, about, { index });
    this.steps = about.settings["run.steps"] ?? about.step;
    this.sources = this.#named("source");
    this.evaluations = about.evaluation?.names ?? this.#named("eval");
    this.tools = this.between("tools/", "/calls");
  }

  has(key) {
    return Object.hasOwn(this.latest, key);
  }

  /** For each metric name with this start and end, the part between them. */
  between(start, end = "") {
    const keys = Object.keys(this.latest).filter((key) => key.startsWith(start) && key.endsWith(end));
    return keys.map((key) => key.slice(start.length, key.length - end.length));
  }

  evaluationsOf(source) {
    return this.evaluations.filter((name) => !source || this.settings[`eval.${name}.source`] === source);
  }

  /** A folder at the parent's path may by now hold another run, whose first step took another time. */
  parentAmong(runs) {
    const isParent = (other) =>
      other.id === this.fork?.parent_id &&
      other.step >= this.fork.step &&
      (!this.fork.step || other.first_step_seconds === this.first_step_seconds);
    return runs.find(isParent);
  }

  request(name, params) {
    return request(name, { ...params, run: this.id });
  }

  /** A function from each of the keys to its curve. */
  async curves(keys, { first, last }) {
    const known = [...new Set(keys)].filter((key) => this.has(key));
    const batches = Map.groupBy(known, (_, index) => Math.floor(index / KEYS_PER_REQUEST)).values();
    const load = (batch) => this.request("curves", { keys: JSON.stringify(batch), first, last });
    const curves = Object.assign({}, ...(await Promise.all([...batches].map(load))));
    return (key) => curves[key] ?? NO_CURVE;
  }

  /** From the metrics too, in case the recipe is lost. */
  #named(section) {
    const inRecipe = Object.entries(this.settings).filter(([key, name]) => key === `${section}.${name}.name`);
    const inMetrics = this.between(`${section}/`, "/episodes").filter((name) => !name.includes("/"));
    return [...new Set([...inRecipe.map(([, name]) => name), ...inMetrics])];
  }
}

/** The prefix of a source's metrics, or with no source that of all training episodes. */
export function metricPrefix(source) {
  return source ? `source/${source}/` : "train/";
}
