// Builds elements. Text only ever becomes text nodes, so nothing from a run can be markup.

// Control characters other than tab and newline, overrides of text direction, and lone surrogates.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\p{Surrogate}]/gu;

export function printable(text) {
  return String(text).replace(UNSAFE, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** `name` is a tag and its classes, as in "div.card.wide". Attributes may be left out. */
export function h(name, ...content) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, content);
}

/** Replace an element's children. Null, false and empty text are left out. */
export function fill(element, ...content) {
  const children = document.createDocumentFragment();
  for (const child of content.flat(Infinity)) {
    if (child == null || child === false || child === "") continue;
    children.append(child instanceof Node ? child : printable(child));
  }
  element.replaceChildren(children);
  return element;
}

export function cssColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

export function showTip(event, ...content) {
  const tip = fill(document.getElementById("tip"), content);
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const fitsRight = event.clientX + width + 24 < innerWidth;
  tip.style.left = `${Math.max(4, fitsRight ? event.clientX + 14 : event.clientX - width - 14)}px`;
  tip.style.top = `${Math.max(4, Math.min(event.clientY + 14, innerHeight - height - 8))}px`;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}

/** A canvas that `draw(context, width, height)` paints whenever its size changes. */
export function canvas(label, height, draw) {
  const element = h("canvas", { role: "img", "aria-label": label, style: { height: `${height}px` } });
  const observer = new ResizeObserver(() => {
    if (!element.isConnected) return observer.disconnect();
    const width = element.clientWidth;
    [element.width, element.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const context = element.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(element).fontFamily}`;
    draw(context, width, height);
  });
  observer.observe(element);
  return element;
}
