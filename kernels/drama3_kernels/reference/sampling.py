"""Top-k and top-p sampling by Gumbel-max. The noise depends only on seed, position and codebook.

A slot with an epsilon follows Fish's *reference sampling*. Its token must be at least that likely,
and drops the column that crosses top-p. A repeat, end-of-speech included, takes the likeliest
token. Its codes have no cap on top-k.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drama3_kernels import batch as tables
from drama3_kernels.batch import Batch
from drama3_kernels.operands import Vocabulary

MIN_TEMPERATURE = 1e-5
CODE_TOP_K = 30  # the most that codes after c0 take
RESAMPLE_TEMPERATURE, RESAMPLE_TOP_K, RESAMPLE_TOP_P = 1.0, 30, 0.95
RESAMPLE = 255  # the resample's noise stream; a first sample uses its codebook's number
GOLDEN_RATIO, MIX_A, MIX_B = 0x9E3779B9, 0x7FEB352D, 0x846CA68B


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> 16)) * np.uint32(MIX_A)
    x = (x ^ (x >> 15)) * np.uint32(MIX_B)
    return (x ^ (x >> 16)).astype(np.uint32)


def gumbel(seeds: Tensor, positions: Tensor, stream: int, columns: int) -> Tensor:
    """[n, columns] of noise for int32 `seeds` [n, 2] and `positions` [n]."""
    low, high = seeds.cpu().numpy().astype(np.uint32).T
    counter = positions.cpu().numpy().astype(np.uint32) * np.uint32(256) + np.uint32(stream)
    first = _mix(_mix(low + np.uint32(GOLDEN_RATIO)) ^ counter)
    second = _mix(_mix(first) + high)
    column = np.arange(columns, dtype=np.uint32) * np.uint32(GOLDEN_RATIO)
    bits = _mix(_mix(column + first[:, None]) ^ second[:, None])
    uniform = (torch.from_numpy((bits >> 9).astype(np.float32)) + 0.5) * 2.0**-23
    return -(-uniform.log()).log().to(seeds.device)


def survivors(
    logits: Tensor,
    temperature: Tensor | float,
    top_k: Tensor | int,
    top_p: Tensor | float,
    keep_edge: Tensor | bool,
    epsilon: Tensor | float = 0.0,
) -> Tensor:
    """Scaled logits, with -inf where a column may not be sampled.

    Top-p reads the probabilities from before top-k. `keep_edge` keeps the column that crosses it.
    """
    scale = torch.as_tensor(temperature).clamp(min=MIN_TEMPERATURE)
    scaled = (logits - logits.amax(1, keepdim=True)) / scale
    ranked, order = scaled.sort(dim=1, descending=True, stable=True)
    probabilities = ranked.softmax(1)
    mass = probabilities.cumsum(1) - probabilities * keep_edge
    ranks = torch.arange(logits.shape[1], device=logits.device)
    passes = (ranks < top_k) & (mass.clamp(max=1) <= top_p) & (probabilities >= epsilon)
    stays = (ranks == 0) | passes
    return scaled.where(torch.empty_like(stays).scatter_(1, order, stays), -torch.inf)


def sample(logits: Tensor, batch: Batch, codebook: int, vocabulary: Vocabulary) -> None:
    """Samples one code for each sampling row, into its label, its slot's row and `batch.sampled`.

    Codebook 0 also samples the token: column 0 of its logits is end-of-speech.
    """
    count = int((batch.logit_rows >= 0).sum())
    rows, logits = batch.logit_rows[:count], logits.sum(0)[:count]
    slots, positions = batch.slots[rows], batch.positions[rows]
    header = batch.slot_table[slots, : tables.SLOT_PAGES]
    temperature = header.view(torch.float32)[:, tables.SLOT_TEMPERATURE, None]
    top_p = header.view(torch.float32)[:, tables.SLOT_TOP_P, None]
    epsilon = header.view(torch.float32)[:, tables.SLOT_EPSILON, None]
    top_k, plain = header[:, tables.SLOT_TOP_K, None], epsilon == 0

    def pick(scores: Tensor, stream: int) -> Tensor:
        seeds = header[:, tables.SLOT_SEED : tables.SLOT_SEED + 2]
        return (scores + gumbel(seeds, positions, stream, scores.shape[1])).argmax(1).int()

    if codebook == 0:
        logits = logits[:, : 1 + vocabulary.codes]
        code = pick(survivors(logits, temperature, top_k, top_p, plain, epsilon), 0) - 1
        window = header[:, tables.SLOT_WINDOW : tables.SLOT_WINDOW + tables.WINDOW]
        token = torch.where(code < 0, vocabulary.eos, vocabulary.semantic_start + code)
        repeated = ((code >= 0) | ~plain[:, 0]) & (window == token[:, None]).any(1)
        again = survivors(logits, RESAMPLE_TEMPERATURE, RESAMPLE_TOP_K, RESAMPLE_TOP_P, True)
        repeated &= header[:, tables.SLOT_REPETITION_AWARE] != 0
        second = torch.where(plain[:, 0], pick(again, RESAMPLE), logits.argmax(1).int())
        code = torch.where(repeated, second - 1, code)
        ended = code < 0
        token = torch.where(ended, vocabulary.eos, vocabulary.semantic_start + code)
        batch.sampled[:count, 0] = batch.slot_table[slots, tables.SLOT_ROW] = token
        batch.slot_table[slots, tables.SLOT_WINDOW + (positions + 1) % tables.WINDOW] = token
    else:
        capped = torch.where(plain, top_k.clamp(max=CODE_TOP_K), top_k)
        scores = survivors(logits, temperature, capped, top_p, False)
        code, ended = pick(scores, codebook), batch.labels[rows, 0] == vocabulary.codes
    batch.labels[rows, codebook] = torch.where(ended, vocabulary.codes, code)
    code = torch.where(ended, 0, code)
    batch.sampled[:count, 1 + codebook] = code
    batch.slot_table[slots, tables.SLOT_ROW + 1 + codebook] = code
