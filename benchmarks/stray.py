"""How far a rounded model's log-probabilities stray from the exact one's, on any server.

    python -m benchmarks.stray ours=EXACT_URL,ROUNDED_URL other=EXACT_URL,ROUNDED_URL

Both servers of a pair answer the race's prompts greedily. Their five likeliest tokens are compared
at each step, for as long as the two have written the same.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator

import httpx

from benchmarks.race import QUESTION, TIMEOUT_SECONDS, Json, new_image, user_message

TOKENS = 48
TOPICS = (
    "the city of Rome",
    "how bees make honey",
    "why the sky is blue",
    "the rules of chess",
    "a recipe for bread",
    "the French Revolution",
    "how to sort a list in Python",
    "the planet Mars",
)
REQUESTS = ("Write about {}.", "Explain {} to a child.", "Give five facts about {}.")


def steps(url: str, message: Json) -> list[Json]:
    body = {"messages": [message], "temperature": 0, "max_tokens": TOKENS}
    reply = httpx.post(
        f"{url}/v1/chat/completions",
        json=body | {"logprobs": True, "top_logprobs": 5},
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    )
    return list(reply.raise_for_status().json()["choices"][0]["logprobs"]["content"])


def differences(exact: list[Json], rounded: list[Json]) -> Iterator[float]:
    for ours, theirs in zip(exact, rounded, strict=False):
        found = {each["token"]: each["logprob"] for each in theirs["top_logprobs"]}
        for each in ours["top_logprobs"]:
            if each["token"] and each["token"] in found:  # some servers name no control token
                yield abs(each["logprob"] - found[each["token"]])
        if ours["token"] != theirs["token"]:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="NAME=EXACT_URL,ROUNDED_URL")
    parser.add_argument("--images", type=int, default=8)
    arguments, rng = parser.parse_args(), random.Random(0)
    prompts = {
        "text": [user_message(each.format(topic)) for each in REQUESTS for topic in TOPICS],
        "images": [user_message(new_image(rng), QUESTION) for _ in range(arguments.images)],
    }
    print("| Server | Prompts | Values | Mean difference | Root mean square |\n" + "|---" * 5 + "|")
    for pair in arguments.pairs:
        name, _, urls = pair.partition("=")
        for kind, messages in prompts.items():
            answers = ([steps(url, message) for url in urls.split(",")] for message in messages)
            found = [each for both in answers for each in differences(*both)]
            spread = math.sqrt(statistics.fmean(each**2 for each in found))
            print(
                f"| {name} | {kind} | {len(found)} | {statistics.fmean(found):.4f} | {spread:.4f} |"
            )


if __name__ == "__main__":
    main()
