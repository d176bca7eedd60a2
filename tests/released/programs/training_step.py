import numpy as np
import optax
from flax import nnx

from jaxserve import training

model = training.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
optimizer = nnx.Optimizer(model, optax.adam(1e-5), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, token_ids):
    loss, gradients = nnx.value_and_grad(lambda model: -model.logprobs(token_ids).mean())(model)
    optimizer.update(model, gradients)
    return loss


train_step(model, optimizer, np.array([[1, 504, 3575, 282, 4649]]))
training.save_checkpoint(model, "./tuned")  # jaxserve serve ./tuned
