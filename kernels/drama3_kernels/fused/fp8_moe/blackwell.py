"""The experts through FlashInfer's block-scale kernel, which exists for Blackwell alone.

Only a tuned table selects it. It keeps the checkpoint's float32 scales.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.launch import is_compiling
from drama3_kernels.operands import MoeWeights


def flashinfer_experts(
    x: Tensor, x_scales: Tensor, front: Tensor, weights: MoeWeights, slots: Tensor
) -> Tensor:
    """[2, T, D]: the routed experts' sum, and the shared expert. `x` is quantised."""
    (experts, width, inner), shared = weights.down.shape, weights.shared_down.shape[1]
    out = weights.shared_down.new_empty(2, len(x), width)
    if is_compiling():
        return out
    from flashinfer.fused_moe import trtllm_fp8_block_scale_moe
    from flashinfer.tllm_enums import RoutingMethodType

    columns = front.sum(0)[:, : 2 * shared + experts + 1]
    gate, up, logits, share = columns.split([shared, shared, experts, 1], 1)
    trtllm_fp8_block_scale_moe(
        routing_logits=logits.where(slots[:, None] > 0, 0).contiguous(),  # padding may hold NaN
        routing_bias=None,
        hidden_states=x,
        hidden_states_scale=x_scales.T.contiguous(),
        gemm1_weights=weights.up,
        gemm1_weights_scale=weights.up_scale,
        gemm2_weights=weights.down,
        gemm2_weights_scale=weights.down_scale,
        num_experts=experts,
        top_k=weights.top_k,
        n_group=None,
        topk_group=None,
        intermediate_size=inner,
        local_expert_offset=0,
        local_num_experts=experts,
        routed_scaling_factor=None,
        routing_method_type=RoutingMethodType.Renormalize.value,
        output=out[0],
    )
    shared_inner = (F.silu(gate) * up * share.sigmoid()).to(out.dtype)
    torch.mm(shared_inner, weights.shared_down.T, out=out[1])
    return out
