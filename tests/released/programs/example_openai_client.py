"""Call a tool and get typed output from a running server, with OpenAI's client (pip install openai).

jaxserve serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_client.py [URL]
"""

import json
import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("JAXSERVE_API_KEY", "none"))
model = client.models.list().data[0].id

# A grammar makes a named call valid on any model. With a larger one, tool_choice="auto" leaves the choice to it.
WEATHER = {"Oslo": "snow", "Lima": "sun"}
parameters = {"type": "object", "properties": {"town": {"enum": list(WEATHER)}}, "required": ["town"]}
reply = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "Weather in Oslo?"}],
    tools=[{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
    tool_choice={"type": "function", "function": {"name": "weather"}},
    temperature=0,
)
call = reply.choices[0].message.tool_calls[0].function
town = json.loads(call.arguments)["town"]
print(f"{call.name}({town!r}) -> {WEATHER[town]}")


class Advice(BaseModel):
    wear: Literal["coat", "shirt"]
    stay_inside: bool


# The schema is enforced, but the model is not shown it, so the prompt asks for JSON too.
question = f"There is {WEATHER[town]} in {town}. Should I wear a coat or a shirt? Answer in JSON."
reply = client.chat.completions.parse(
    model=model, messages=[{"role": "user", "content": question}], response_format=Advice, temperature=0
)
print(repr(reply.choices[0].message.parsed))
