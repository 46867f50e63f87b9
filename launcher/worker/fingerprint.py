"""Describes what decides how a rank's arithmetic rounds."""

import torch

from launcher.worker.cores import processor_name


def hardware_fingerprint(target: torch.device) -> str:
    """Ranks with different fingerprints may get different bits from the same product."""
    if target.type == "cuda":
        card = torch.cuda.get_device_properties(target)
        device = f"{card.name} x{card.multi_processor_count}"
    else:
        device = f"{processor_name()} x{torch.get_num_threads()}"
    return f"{device}, torch {torch.__version__}, CUDA {torch.version.cuda}"
