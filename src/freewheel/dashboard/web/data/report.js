// Answers the page's queries from a saved report, which has whole curves and a sample of the episodes.

export const report = JSON.parse(document.getElementById("report").textContent);

const RANKS = {
  newest: (episode) => -episode.id,
  oldest: (episode) => episode.id,
  highest: (episode) => (episode.reward == null ? null : -episode.reward),
  lowest: (episode) => episode.reward,
  overpaid: (episode) =>
    episode.reward == null || episode.audit == null ? null : episode.audit - episode.reward,
};

const UNCOUNTED = ["stale", "unused", "waiting"];
const PROBLEMS = {
  error: (call) => call.error,
  fault: (call) => call.fault,
  invalid: (call) => !call.valid,
  any: (call) => call.error || call.fault || !call.valid,
};

function matching(run, query) {
  const matches = (wanted, value) => !wanted || wanted === value;
  const within = (low, value, high) =>
    (low == null || (value != null && value >= low)) && (high == null || (value != null && value <= high));
  const text = JSON.stringify(query.text ?? "")
    .slice(1, -1)
    .toLowerCase();
  return run.episodes
    .filter(
      ({ summary, details }) =>
        summary.evaluation === (query.evaluation ?? "") &&
        matches(query.source, summary.source) &&
        matches(query.task, summary.task_id) &&
        matches(query.state, summary.state) &&
        matches(query.ending, summary.ending) &&
        within(query.first, summary.step, query.last) &&
        within(query.least, summary.reward, query.most) &&
        (!query.tool || summary.tools.includes(query.tool)) &&
        (!query.counted || (summary.reward != null && !UNCOUNTED.includes(summary.state))) &&
        (!query.calls ||
          details.tool_calls.some(
            (call) => matches(query.tool, call.name) && PROBLEMS[query.calls]?.(call),
          )) &&
        JSON.stringify([details.messages, details.task, details.task_id, details.info, details.error])
          .toLowerCase()
          .includes(text),
    )
    .map((saved) => saved.summary);
}

function findEpisode(run, { id, evaluated }) {
  return run.episodes.find(
    ({ summary }) => summary.id === Number(id) && Boolean(summary.evaluation) === evaluated,
  );
}

function groupName({ evaluation, group, step }) {
  return evaluation ? `${evaluation} ${step} ${group}` : group;
}

const QUERIES = {
  run: (run) => run.run,
  curves: (run, query) => run.curves[query.first ?? 0] ?? run.curves[0],
  tools: (run) => run.tools,
  comparison: () => report.comparison,
  devices: (run, query) => run.devices[query.first ?? 0] ?? run.devices[0],
  map: (run, query) => run.map[query.source ?? ""],
  audits: (run, query) => run.audits[query.source ?? ""] ?? [],
  episode: (run, query) => findEpisode(run, query)?.details,
  tokens: (run, query) => findEpisode(run, query)?.tokens,
  episodes(run, query) {
    const rank = RANKS[query.order] ?? RANKS.newest;
    const found = matching(run, query).filter((episode) => rank(episode) != null);
    return { episodes: found.sort((a, b) => rank(a) - rank(b) || b.id - a.id), next: null };
  },
  lookup(run, { text }) {
    const all = run.episodes.map((saved) => saved.summary);
    const ofTask = all.filter((episode) => episode.task_id === text);
    const byEvaluation = [...Map.groupBy(ofTask, (episode) => episode.evaluation)];
    return {
      episodes: all.filter(({ id }) => String(id) === text.replace(/^#/, "")),
      tasks: Object.fromEntries(byEvaluation.map(([name, episodes]) => [name, episodes.length])),
    };
  },
  /** The run's own totals, which are saved only for the unfiltered lists. */
  count: (run, query) => run.counts[query.evaluation ?? ""],
  group(run, query) {
    const name = groupName(findEpisode(run, query).summary);
    const members = run.episodes.filter(({ summary }) => groupName(summary) === name);
    return members.map((saved) => saved.details).sort((a, b) => a.id - b.id);
  },
  task: (run, query) =>
    run.tasks.find((saved) => ["evaluation", "source", "task"].every((key) => saved[key] === query[key])),
};

export function answerFromReport(name, query) {
  if (name === "changes") return { status: 200, content: report.runs.map(({ run }) => ({ id: run.id })) };
  const saved = report.runs.find(({ run }) => run.id === query.run); // a comparison is of no one run
  const content = QUERIES[name](saved, query);
  const error =
    "This report doesn't hold that. Run `freewheel dashboard` on the run folder to see everything.";
  return content ? { status: 200, content } : { status: 400, content: { error } };
}
