// Checks a choice of pages, such as "1,4-6", as the gateway will.

import { count } from "../format.js";

const RANGE = /^(\d{1,9}) ?(?:([-–—]) ?(\d{1,9})?)?$/;

/** What is wrong with the choice, or "". `total` is null until the gateway has counted them. */
export function pagesProblem(choice, total) {
  for (const piece of choice ? choice.split(",") : []) {
    const [, first, , last = first] = piece.trim().match(RANGE) ?? [];
    if (!first) return "Write its pages like 2-3, or 1,4-6.";
    if (Number(first) < 1) return "Its pages count from 1.";
    if (Number(first) > Number(last)) return `Put the lower page first, as in ${last}-${first}.`;
    if (total && Number(last) > total) return `It has only ${count(total, "page")}.`;
  }
  return "";
}
