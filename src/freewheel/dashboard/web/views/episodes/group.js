// The episodes of one group side by side, from where they differ.

import { linkWith, episodeKey } from "data/route";
import { MEAN_RULE, fold, notice, pill, rewardPill } from "ui/components";
import { h } from "ui/dom";
import { counted, number, signed, words } from "ui/format";
import { transcript } from "views/episodes/transcript";

export async function groupView({ run, episode, address, params }) {
  const members = await run.request("group", address);
  members.sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.id - b.id);
  const { count, counted: included, reward: average } = episode.group_totals;
  const images = Object.assign({}, ...members.map((member) => member.images));
  const variants = [
    ...Map.groupBy(members, (member) =>
      JSON.stringify([member.messages, member.reward, member.state, member.error]),
    ).values(),
  ];
  const nonEmpty = variants.map(([member]) => member).filter((member) => member.messages.length);
  const shared = nonEmpty.length > 1 ? sharedMessages(nonEmpty) : 0;
  const columns = variants.map((identical) => {
    const [member] = identical;
    const facts = [
      variants.length > 1 &&
        included > 0 &&
        member.reward != null &&
        `${signed(member.reward - average)} from the mean`,
      member.ending && words(member.ending),
    ];
    return h(
      "div.column",
      { "aria-current": variants.length > 1 && identical.some(({ id }) => id === episode.id) && "true" },
      h(
        "header",
        h(
          "div.line",
          rewardPill(member.reward),
          !["trained", "evaluated"].includes(member.state) && pill(member.state),
          h("span.note", facts.filter(Boolean).join(" · ")),
        ),
        h(
          "div.members",
          identical.map((copy) =>
            h("a", { href: linkWith({ episode: episodeKey(copy), tab: null }) }, `#${copy.id}`),
          ),
        ),
      ),
      member.error && notice("bad", member.error),
      transcript(member, { from: shared, marked: params.text, images }),
    );
  });
  const order =
    variants.length === members.length
      ? "The best come first."
      : "The best come first, and identical ones share a column.";
  return [
    h(
      "p",
      `${counted(count, "episode")} of task ${episode.task_id}`,
      included > 0 && `, with a mean reward of ${number(average)}`,
      included > 0 && included < count && ` over ${number(included)} of them`,
      members.length < count ? `. ${number(members.length)} of them are shown. ` : ". ",
      variants.length > 1 ? order : members.length > 1 && "All are identical.",
    ),
    included < count && h("p.note", MEAN_RULE),
    shared > 0 &&
      fold(
        "shared",
        `They begin with the same ${shared > 1 ? `${shared} messages` : "message"}`,
        transcript(nonEmpty[0], { until: shared, images }),
      ),
    h("div.columns", columns),
  ];
}

export function sharedMessages([first, ...others]) {
  const differs = (message, index) =>
    others.some((other) => JSON.stringify(other.messages[index]) !== JSON.stringify(message));
  const index = first.messages.findIndex(differs);
  return index < 0 ? first.messages.length : index;
}
