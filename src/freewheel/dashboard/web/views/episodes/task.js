// One task across training: each group that was sampled for it, and its rewards.

import { linkWith, episodeKey, link } from "data/route";
import { chart, sharedOptions } from "ui/chart";
import { MEAN_RULE, rewardTone, table } from "ui/components";
import { h } from "ui/dom";
import { counted, number } from "ui/format";

export async function taskView({ run, episode }) {
  const filters = { source: episode.source, task: episode.task_id, evaluation: episode.evaluation };
  const { count, groups } = await run.request("task", filters);
  const scored = groups.filter((group) => group.counted);
  const byStep = Map.groupBy(scored, (group) => group.step);
  const steps = [...byStep.keys()];
  const values = [...byStep.values()].map(meanOfGroups);
  const series = [
    {
      label: "reward",
      color: "c0",
      curve: { width: 1, steps, values },
      dots: true,
      episodes: { run: run.id, ...filters },
    },
  ];
  const dot = ({ id, reward, state, counted: isCounted }) =>
    h(`a.dot.${rewardTone(reward)}${isCounted ? "" : ".uncounted"}`, {
      href: linkWith({ episode: episodeKey({ id, evaluation: episode.evaluation }), tab: null }),
      title: `Episode ${id}: ${state}, reward ${number(reward)}`,
      "aria-current": id === episode.id && "true",
    });
  return [
    h(
      "p",
      `Task ${episode.task_id} of ${episode.source} was played ${counted(count, "time")}${count > groups.length ? `, and these are ${groups.length} of them` : ""}. `,
      h("a", { href: link("episodes", { run: run.id, ...filters }) }, "List its episodes →"),
    ),
    chart({
      ...sharedOptions([run], {}),
      title: "Mean reward on this task",
      fromZero: true,
      fixed: true,
      series,
    }),
    table(
      [">Step", ">Mean reward", "Episodes"],
      groups.map((group) => [
        number(group.step),
        number(group.reward),
        h("span.dots", group.episodes.map(dot)),
      ]),
    ),
    groups.some((group) => group.counted < group.episodes.length) &&
      h("p.note", `${MEAN_RULE} Those are hollow.`),
  ];
}

function meanOfGroups(groups) {
  const total = (valueOf) => groups.reduce((sum, group) => sum + valueOf(group), 0);
  return total((group) => group.reward * group.counted) / total((group) => group.counted);
}
