"""Ask a running server about a picture. Usage: python describe_picture.py FILE [URL]

Start one with `jaxserve serve HuggingFaceTB/SmolVLM-256M-Instruct`. This needs the openai package.
"""

import base64
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(base_url=sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000/v1", api_key="none")
data = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
picture = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}", "detail": "low"}}
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": [picture, {"type": "text", "text": "Describe this picture briefly."}]}],
    max_tokens=64,
    temperature=0,
)
print(reply.choices[0].message.content)
