// The address holds all that is being looked at, so any view can be bookmarked or sent.

export function currentRoute() {
  return parseRoute(location.hash);
}

export function parseRoute(hash) {
  const [, view, query] = hash.match(/^#\/(\w*)\??(.*)/s) ?? [];
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

export function query(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== ""));
}

export function link(view, params) {
  return `#/${view}?${query(params)}`;
}

/** This address, with some parameters changed. Null removes one. */
export function linkWith(changes) {
  const { view, params } = currentRoute();
  return link(view, { ...params, ...changes });
}

export function navigate(changes) {
  location.hash = linkWith(changes);
}

/** Changes the address without drawing it, and without a new entry in the history. */
export function amendAddress(changes) {
  history.replaceState(history.state, "", linkWith(changes));
}

/** Evaluations number their episodes apart from training, so theirs are written "e12". */
export function episodeKey({ id, evaluation }) {
  return `${evaluation ? "e" : ""}${id}`;
}

export function parseEpisodeKey(key) {
  return { evaluated: key.startsWith("e"), id: key.replace(/^e/, "") };
}
