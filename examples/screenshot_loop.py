"""An agent that clicks buttons on a drawn screen, and is sent a screenshot after each click.

Start a stack with `triptych up`, and then run this. Each step shows that only its new screenshot
and its new tokens are computed. The default model is far too small to click well.
"""

import json
import os
import sys

from PIL import Image, ImageDraw

from triptych import Client, message, tool, tool_result
from triptych.client import DEFAULT_ADDRESS

STEPS = 4
BUTTONS = ["red", "green", "blue"]
CLICK = tool(
    "click",
    "Click a button, and see the screen afterwards.",
    {
        "type": "object",
        "properties": {"button": {"enum": BUTTONS}},
        "required": ["button"],
        "additionalProperties": False,
    },
)


def screenshot(clicks: list[str]) -> Image.Image:
    screen = Image.new("RGB", (480, 240), "white")
    draw = ImageDraw.Draw(screen)
    draw.text((20, 20), f"Clicked: {', '.join(clicks) or 'nothing'}", "black", font_size=24)
    for place, colour in enumerate(BUTTONS):
        draw.rectangle((20 + 150 * place, 100, 150 + 150 * place, 200), colour)
    return screen


def main(address: str = DEFAULT_ADDRESS) -> None:
    clicks: list[str] = []
    conversation = [message("user", "Click each button once.", [screenshot(clicks)], detail="low")]
    with Client(address, api_key=os.environ.get("TRIPTYCH_API_KEY")) as client:
        for step in range(1, STEPS + 1):
            answer = client.generate(conversation, tools=[CLICK], tool_choice=CLICK, seed=step)
            [call] = answer.tool_calls
            clicks.append(json.loads(call.arguments)["button"])
            result = tool_result(call, "Done.", [screenshot(clicks)], detail="low")
            conversation += [answer.to_message(), result]
            usage = answer.usage
            print(
                f"step {step}: click {clicks[-1]}; "
                f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
