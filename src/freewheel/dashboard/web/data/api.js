// Queries the server, or in a saved report the data that it holds.

import { answerFromReport, report } from "data/report";
import { query } from "data/route";

/** An error to show to the user, as opposed to a bug in this page. */
export class QueryError extends Error {}

/** How many requests the server has not answered. A view that was drawn meanwhile may be incomplete. */
export let unanswered = 0;

export async function request(name, params = {}) {
  const { status, content } = report ? answerFromReport(name, params) : await fetchResult(name, params);
  if (status !== 200) throw new QueryError(content.error);
  return content;
}

async function fetchResult(name, params) {
  let response;
  try {
    response = await fetch(`api/${name}?${query(params)}`);
    if (response.status < 500) return { status: response.status, content: await response.json() };
  } catch {
    unanswered += 1;
    throw new QueryError("The dashboard's server doesn't answer. Is `freewheel dashboard` still running?");
  }
  throw new QueryError("The dashboard's server failed. Its terminal says why.");
}

/** The result of `build`, or if a query fails, the result of `show` for its message. */
export async function catchQueryError(build, show) {
  try {
    return await build();
  } catch (error) {
    if (!(error instanceof QueryError)) throw error;
    return show(error.message);
  }
}
