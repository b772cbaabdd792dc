"""What this machine's CPU can do, by its instruction sets. Nothing here is timed, so every launch finds the same."""

import torch


def is_amd_with_avx512() -> bool:
    """Zen 4 and later. Only AMD has SSE4a."""
    return bool(torch.cpu.get_capabilities().get("sse4a")) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_fast_bf16() -> bool:
    """Intel's processors report AVX-512 BF16 too, but without AMX they multiply no faster in it."""
    has = torch.cpu.get_capabilities().get
    return torch.backends.mkldnn.is_available() and bool(
        has("amx_bf16") or (is_amd_with_avx512() and has("avx512_bf16"))
    )
