// One task across training: each group that was sampled for it, and its rewards.

import { linkWith, episodeKey, link } from "data/route";
import { chart, sharedOptions } from "ui/chart";
import { rewardTone, table } from "ui/components";
import { h } from "ui/dom";
import { counted, mean, number } from "ui/format";

export async function taskView({ run, episode }) {
  const filters = { source: episode.source, task: episode.task_id, evaluation: episode.evaluation };
  const { count, groups } = await run.request("task", filters);
  const rewardOf = (group) => mean(group.episodes.map((member) => member.reward));
  const scored = groups.filter((group) => rewardOf(group) != null);
  const steps = [...new Set(scored.map((group) => group.step))];
  const values = steps.map((step) => mean(scored.filter((group) => group.step === step).map(rewardOf)));
  const series = [
    {
      label: "reward",
      color: "c0",
      curve: { width: 1, steps, values },
      dots: true,
      episodes: { run: run.index, ...filters },
    },
  ];
  const dot = ({ id, reward, state }) =>
    h(`a.dot.${rewardTone(reward)}`, {
      href: linkWith({ episode: episodeKey({ id, evaluation: episode.evaluation }), tab: null }),
      title: `Episode ${id}: ${state}, reward ${number(reward)}`,
      "aria-current": id === episode.id && "true",
    });
  return [
    h(
      "p",
      `Task ${episode.task_id} of ${episode.source} was played ${counted(count, "time")}${count > groups.length ? `, and these are ${groups.length} of them` : ""}. `,
      h("a", { href: link("episodes", { run: run.index, ...filters }) }, "List its episodes →"),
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
        number(rewardOf(group)),
        h("span.dots", group.episodes.map(dot)),
      ]),
    ),
  ];
}
