// Numbers as people read them.

export const NONE = "–";

export function number(value) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace(".0e", "e");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

/** With its zeros, so that scores line up. */
export function score(value) {
  return value != null && Math.abs(value) < 10 ? value.toFixed(3) : number(value);
}

export function short(value) {
  const isLarge = Math.abs(value) >= 1e4 && Math.abs(value) < 1e12;
  return isLarge
    ? value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 })
    : number(value);
}

export function signed(value) {
  return `${value > 0 ? "+" : ""}${number(Math.abs(value) < 1e-9 ? 0 : value)}`;
}

export function percent(share) {
  if (share == null) return NONE;
  return share > 0 && share < 0.0005 ? "<0.1%" : `${Number((100 * share).toFixed(share < 0.1 ? 1 : 0))}%`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds === 0) return "0";
  if (seconds < 0.001) return `${number(Number((seconds * 1e6).toPrecision(2)))} µs`;
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 59.5) return `${number(seconds)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const hours = Math.floor(whole / 3600);
  if (!hours) return `${minutes} min ${whole % 60} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function stepRange(first, last) {
  return first === last ? `Step ${number(first)}` : `Steps ${number(first)} to ${number(last)}`;
}

export function words(name) {
  return String(name).replaceAll("_", " ");
}

/** Round values from `low` to `high`, about `count` of them and at least `finest` apart. */
export function ticks(low, high, count, finest = 0) {
  const rough = Math.max(finest, (high - low) / count);
  const stride = [1, 2, 5, 10]
    .map((multiple) => multiple * 10 ** Math.floor(Math.log10(rough)))
    .find((candidate) => candidate >= rough);
  const first = Math.ceil(low / stride);
  return Array.from(
    { length: Math.floor(high / stride + 1e-9) - first + 1 },
    (_, index) => (first + index) * stride,
  );
}

export function mean(values) {
  const known = values.filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}
