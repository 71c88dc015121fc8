"""A CUDA stream whose kernels run on half of a card's multiprocessors."""

import logging
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

logger = logging.getLogger(__name__)

_GROUP = 8  # multiprocessors that the driver hands out together


class _RefusedError(RuntimeError):
    pass


@cache
def half_card_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """Other streams still use the whole card. A graph keeps the half that it was captured on.

    It is a stream of a green context, since those that torch makes take no priority. Where the
    driver will not divide the card, this says so and gives a stream on all of it.
    """
    whole = torch.cuda.Stream(device, priority)
    try:
        return torch.cuda.ExternalStream(_green_stream(whole.device.index, priority), whole.device)
    except _RefusedError as error:
        logger.warning("%s cannot be divided (%s), so small steps take 2%% longer", device, error)
        return whole


def _green_stream(index: int, priority: int) -> int:
    (card,) = _results(driver.cuDeviceGet(index))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = _results(driver.cuDeviceGetDevResource(card, kind))
    count = whole.sm.smCount // 2 // _GROUP * _GROUP
    halves, _, _ = _results(driver.cuDevSmResourceSplitByCount(1, whole, 0, count))
    (half,) = _results(driver.cuDevResourceGenerateDesc(halves[:1], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (context,) = _results(driver.cuGreenCtxCreate(half, card, flags))
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    (stream,) = _results(driver.cuGreenCtxStreamCreate(context, flags, priority))
    return int(stream)


def _results(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise _RefusedError(returned[0].name)
    return returned[1:]
