"""Says where a loaded model lies."""

from typing import Any


def _stages(info: dict[str, Any]) -> str:
    if len(info["stages"]) == 1:
        return ""
    *earlier, last = (
        f"{stage['layers']} on {stage['device']} ({stage['bytes'] / 1e9:.2f} GB)"
        for stage in info["stages"]
    )
    return f"its layers are split, with {', '.join(earlier)} and {last}"


def _host(info: dict[str, Any]) -> str:
    layers, expert_layers = info["host_layers"], info["host_expert_layers"]
    parts = [f"the first {layers} layers"] if layers else []
    if expert_layers > layers:
        parts.append(f"the experts of {expert_layers - layers} {'more' if layers else 'layers'}")
    if not parts:
        return ""
    prompts = "stream through the GPU" if info["streams_weights"] else "stay there"
    return (
        f"{' and '.join(parts)} run on the CPU ({info['host_bytes'] / 1e9:.2f} GB),"
        f" and {prompts} for long prompts"
    )


def describe_placement(info: dict[str, Any]) -> str:
    """Takes C++'s `ModelInfo`. It is empty for a model that lies whole on one device."""
    return "; ".join(filter(None, (_stages(info), _host(info))))
