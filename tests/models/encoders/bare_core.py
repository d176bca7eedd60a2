"""A core's start-up, scheduler and runner, with no front and no process."""

from dataclasses import asdict

import jax
import numpy as np

from jaxserve import EngineArgs
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Add, Sampling, SequenceState, Start
from jaxserve.protocol.prompt_parts import Tokens
from jaxserve.runtime.scheduling.scheduler import Scheduler
from jaxserve.runtime.startup import startup


def start(model, **options):
    args = EngineArgs(str(model), **options)
    message = Start(args=asdict(args), files=ModelFiles.find(args.model), is_first=True)
    return startup.start(message, lambda news: None, borrowed=jax.devices()[: args.tensor_parallel_size])


def vectors_of(device, prompts, **of_each):
    """Each prompt's vector, or the reason why it failed. `of_each` has a list for any field of `Sampling`."""
    scheduler = Scheduler(device.limits)
    for number, prompt in enumerate(prompts):
        sampling = Sampling(max_tokens=0, embeds=True, **{name: values[number] for name, values in of_each.items()})
        scheduler.add(Add([Tokens(prompt)], sampling, [SequenceState(id=number, noise_key=0)]))
    results = {}
    while step := scheduler.plan():
        *failures, report = scheduler.finish(step, device.runner.forward(step.plan).sample(None)())
        results |= {failure.id: failure.reason for failure in failures}
        results |= {number: np.frombuffer(vector, "<f4") for number, vector in report.embeddings.items()}
    scheduler.check_idle()
    return [results[number] for number in range(len(prompts))]
