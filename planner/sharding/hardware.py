"""The speeds of a device and its links, from which plans estimate their time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Hardware(NamedTuple):
    """The peak rates of one device.

    Attributes:
        flops: Float32 operations per second.
        memory_bandwidth: Bytes per second to or from its memory.
        link_bandwidth: Bytes per second, one way, to devices in the same host.
        network_bandwidth: Bytes per second, one way, to devices in other hosts.
        devices_per_host: The number of devices in a host.
        latency: The seconds that it takes to start a collective.
    """

    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    devices_per_host: int
    latency: float = 2e-5


# NVIDIA's nominal rates for the SXM boards in DGX hosts, which have a network port for each GPU.
PRESETS = {
    "a100": Hardware(19.5e12, 2.039e12, 300e9, 25e9, 8),
    "h100": Hardware(67e12, 3.35e12, 450e9, 50e9, 8),
    "h200": Hardware(67e12, 4.8e12, 450e9, 50e9, 8),
}


def checked_hardware(given: Any) -> Hardware:
    """Converts the `hardware` that a user gave into a `Hardware`, or raises `ValueError`.

    It is the name of a preset, or a mapping of fields. A mapping may name a preset to take the other fields from,
    as in `{"like": "h100", "devices_per_host": 4}`.
    """
    if isinstance(given, Hardware):
        return given
    figures = dict(given) if isinstance(given, Mapping) else {"like": given}
    advice = f"hardware is one of {', '.join(PRESETS)}, or a dict with {', '.join(Hardware._fields)}"
    if "like" in figures:
        if not isinstance(like := figures.pop("like"), str) or like.lower() not in PRESETS:
            raise ValueError(f"{advice}, not {like!r:.80}.")
        figures = PRESETS[like.lower()]._asdict() | figures
    for name, value in figures.items():
        if name not in Hardware._fields:
            raise ValueError(f"{advice}. It has no {name!r:.80}.")
        is_number = hasattr(value, "__index__" if name == "devices_per_host" else "__float__")
        if isinstance(value, bool) or not is_number or not 0 < value < math.inf:
            raise ValueError(f"The hardware's {name} is a positive number, not {value!r:.80}.")
    if missing := [name for name in Hardware._fields if name not in figures | Hardware._field_defaults]:
        raise ValueError(
            f'The hardware lacks {", ".join(missing)}. Give them, or a preset to take them from: "like": "h100".'
        )
    return Hardware(**figures)
