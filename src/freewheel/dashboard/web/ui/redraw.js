// Replaces a part of the page without disturbing what the reader is typing or has selected.

import { fill } from "ui/dom";

/** Like `fill`, but the control that has the focus stays in place, with its text and its caret. */
export function fillAroundFocus(element, content) {
  if (content === element.firstChild) return;
  const focused = document.activeElement;
  const kept = focused.name && [...element.children].find((child) => child.contains(focused));
  const fresh = fill(document.createElement("div"), content);
  const named = (parent, name) => parent.querySelector(`[name="${CSS.escape(name)}"]`);
  const children = [...fresh.children];
  const place = kept ? children.findIndex((child) => child.contains(named(fresh, focused.name))) : -1;
  if (place < 0) return element.replaceChildren(...children);
  for (const control of kept === focused ? [kept] : kept.querySelectorAll("[name]"))
    followAddress(control, named(fresh, control.name));
  for (const child of [...element.children]) if (child !== kept) child.remove();
  kept.before(...children.slice(0, place));
  kept.after(...children.slice(place + 1));
}

/** A field takes the address's value only if that has changed, and not because of what the field holds. */
function followAddress(control, fresh) {
  if (control.matches("select")) {
    control.toggleAttribute("data-set", fresh.hasAttribute("data-set"));
    control.value = fresh.value;
  } else if (fresh.defaultValue !== (control.dataset.applied ?? control.defaultValue)) {
    control.value = fresh.defaultValue;
    control.dataset.applied = fresh.defaultValue;
  }
}

/** Returns a function that selects the same text again, if `element` still has it. */
export function rememberSelection(element) {
  const selection = getSelection();
  if (selection.isCollapsed) return () => {};
  const range = selection.getRangeAt(0);
  const nodes = textNodes(element);
  const selected = nodes.filter((node) => range.intersectsNode(node));
  if (!selected.length) return () => {};
  // An end is found again by its text, counted from the last: new rows are added at the top.
  const describe = (node, offset) => {
    const alike = nodes.filter((other) => other.data === node.data);
    return { text: node.data, fromLast: alike.indexOf(node) - alike.length, offset };
  };
  const first = selected[0];
  const last = selected.at(-1);
  const ends = [
    describe(first, first === range.startContainer ? range.startOffset : 0),
    describe(last, last === range.endContainer ? range.endOffset : last.length),
  ];
  return () => {
    const now = textNodes(element);
    const [start, end] = ends.map(({ text, fromLast }) =>
      now.filter((node) => node.data === text).at(fromLast),
    );
    if (start && end) selection.setBaseAndExtent(start, ends[0].offset, end, ends[1].offset);
  };
}

function textNodes(element) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  return nodes;
}
