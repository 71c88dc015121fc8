"""Faults to plant in any set of operations, the fused ones included."""

from dataclasses import replace

from sglang_drama3.probes.spy import intercepted


def _with_experts(ops, change):
    def call(name, *args):
        if name == "moe":
            stream, norm, weights, batch = args
            args = stream, norm, replace(weights, **change(weights)), batch
        return getattr(ops, name)(*args)

    return intercepted(call)


def swapped_scale(ops):
    """In each expert's down product, the first block and the last have each other's scale."""

    def change(weights):
        scales = weights.down_scale.clone()
        scales.flatten(1)[:, [0, -1]] = weights.down_scale.flatten(1)[:, [-1, 0]]
        return {"down_scale": scales}

    return _with_experts(ops, change)


def swapped_scales(ops):
    """Each expert's gate has the scales of its up product, and the other way round."""

    def change(weights):
        return {"up_scale": weights.up_scale.roll(weights.up_scale.shape[1] // 2, 1)}

    return _with_experts(ops, change)


def dropped_expert(ops):
    """Each row goes without the least of its experts."""
    return _with_experts(ops, lambda weights: {"top_k": weights.top_k - 1})


def stale_state(ops):
    """A decode step gives the right result, but DeltaNet's memory does not learn of it."""

    def call(name, *args):
        if name != "deltanet" or args[3].has_prefills:
            return getattr(ops, name)(*args)
        tensors = [tensor for tensor in args[2] if tensor is not args[2].history]
        before = [tensor.clone() for tensor in tensors]
        result = ops.deltanet(*args)
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(old)
        return result

    return intercepted(call)
