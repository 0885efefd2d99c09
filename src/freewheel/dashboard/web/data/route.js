// The address holds all that is being looked at, so any view can be bookmarked or sent.

export function currentRoute() {
  const [, view, query] = location.hash.match(/^#\/(\w*)\??(.*)/s) ?? [];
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

/** Evaluations number their episodes apart from training, so theirs are written "e12". */
export function episodeKey({ id, evaluation }) {
  return `${evaluation ? "e" : ""}${id}`;
}

export function parseEpisodeKey(key) {
  return { evaluated: key.startsWith("e"), id: key.replace(/^e/, "") };
}
