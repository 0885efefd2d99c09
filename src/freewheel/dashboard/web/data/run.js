// What the page knows of one run.

import { request } from "data/api";

const NO_CURVE = { width: 1, steps: [], values: [] };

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

  request(name, params) {
    return request(name, { ...params, run: this.index });
  }

  /** A function from each of the keys to its curve. */
  async curves(keys, { first, last }) {
    const known = [...new Set(keys)].filter((key) => this.has(key));
    const curves = await this.request("curves", { keys: JSON.stringify(known), first, last });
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
