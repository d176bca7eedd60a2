"""A step's plan, masks and transfers, to and from the messages that carry them to the other hosts."""

import msgspec
import numpy as np

from jaxserve.protocol.host_messages import RunForward, RunSampler, RunTransfers
from jaxserve.runtime.scheduling.plan import Drafts, Masks, Plan, StepResult, Transfers

_PLAN_DECODER = msgspec.msgpack.Decoder(Plan)
_TRANSFERS_DECODER = msgspec.msgpack.Decoder(Transfers)


def forward_order(plan: Plan) -> RunForward:
    return RunForward(plan=msgspec.msgpack.encode(plan, enc_hook=np.generic.item))


def plan_of(order: RunForward) -> Plan:
    return _PLAN_DECODER.decode(order.plan)


def transfers_order(transfers: Transfers) -> RunTransfers:
    return RunTransfers(transfers=msgspec.msgpack.encode(transfers))


def transfers_of(order: RunTransfers) -> Transfers:
    return _TRANSFERS_DECODER.decode(order.transfers)


def sampler_order(masks: Masks | None) -> RunSampler:
    if masks is None:
        return RunSampler()
    return RunSampler(masked_rows=masks.rows, mask_bits=masks.bits.tobytes(), words_per_row=masks.bits.shape[1])


def masks_of(order: RunSampler) -> Masks | None:
    if not order.mask_bits:
        return None
    bits = np.frombuffer(order.mask_bits, np.int32)
    return Masks(order.masked_rows, bits.reshape(-1, order.words_per_row))


def choices(drafts: Drafts, result: StepResult) -> list[int]:
    """Each host samples and drafts for itself, and computes on with what it got. So these must be the same on all."""
    return result.tokens + [token for tokens in drafts.values() for token in tokens]
