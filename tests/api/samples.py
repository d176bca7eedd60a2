"""A tool, a format and a scripted turn that the tests of every wire format share."""

from typing import Literal

import pydantic

X = {"type": "object", "properties": {"x": {"enum": [1, "é"]}}, "required": ["x"]}
CALLS = '<tool_call>{"name":"f","arguments":{"x":1}}</tool_call><tool_call>{"name":"g"}</tool_call>'
REASONS_AND_CALLS = "{# <tool_call> </think> #}", f"<think>\nHm\n</think>\n\nSo\n{CALLS}"
SHOWS_ALL = (
    "{% for m in messages %}[{{ m.role }}|{{ m.reasoning_content }}|{{ m.content }}|{{ m.tool_call_id }}|"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}]{% endfor %}"
)


class Paint(pydantic.BaseModel):
    colour: Literal["red", "blå"]
    wet: bool
