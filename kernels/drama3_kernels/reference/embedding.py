"""From rows to the inputs of the backbone and the tower."""

import torch
from torch import Tensor

from drama3_kernels.batch import SLOT_PAGES, SLOT_ROW, Batch
from drama3_kernels.operands import Embeddings, Norm, Stream
from drama3_kernels.reference.dense import normalize, total


def _is_audio(rows: Tensor, tables: Embeddings) -> Tensor:
    code = rows[:, :1] - tables.vocabulary.semantic_start
    return (code >= 0) & (code < tables.vocabulary.codes)


def _sum_codes(rows: Tensor, tables: Embeddings, first: int, end: int) -> Tensor:
    books = torch.arange(first, end, device=rows.device)
    return tables.codes[books, rows[:, 1 + first : 1 + end]].float().sum(1)


def embed(batch: Batch, tables: Embeddings) -> Stream:
    """Also fetches each decode slot's last row, and records the page that its KV goes to."""
    count = int(batch.decode_slots.count_nonzero())
    slots, rows = batch.decode_slots[:count], batch.rows
    rows[:count] = batch.slot_table[slots, SLOT_ROW : SLOT_ROW + rows.shape[1]]
    batch.slot_table[slots, SLOT_PAGES + batch.positions[:count]] = batch.pages[:count]
    text, books = tables.tokens[rows[:, 0]].float(), 1 + tables.backbone_codebooks
    audio = (text + _sum_codes(rows, tables, 1, books)) * books**-0.5
    return Stream(torch.where(_is_audio(rows, tables), audio, text))


def tower_input(
    stream: Stream,
    final: Norm,
    hidden: Norm,
    label_norm: Norm,
    label_table: Tensor,
    batch: Batch,
    tables: Embeddings,
) -> Tensor:
    """[T, 2 D] for the first tower layer, which also hears the codes that the backbone does not.

    A decode row's come from its slot, since they may have been sampled after `embed` ran.
    """
    slots, rows = batch.decode_slots[batch.decode_slots > 0], batch.rows.clone()
    rows[: len(slots)] = batch.slot_table[slots, SLOT_ROW : SLOT_ROW + rows.shape[1]]
    rest = _sum_codes(rows, tables, 1 + tables.backbone_codebooks, len(tables.codes))
    label = label_table[batch.labels[:, 0]] + rest * _is_audio(batch.rows, tables)
    state = normalize(normalize(total(stream), final), hidden)
    return torch.cat([normalize(label, label_norm), state], 1)
