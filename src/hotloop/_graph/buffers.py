"""Buffer planning: values whose lifetimes do not overlap share a slot."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class BufferPlan:
    slot_bytes: tuple[int, ...]
    slots: Mapping[Hashable, int]

    @property
    def nbytes(self) -> int:
        return sum(self.slot_bytes)


def plan_buffers(
    timeline: Sequence[Collection[Hashable]],
    sizes: Mapping[Hashable, int],
    lasting: Collection[Hashable],
    *,
    equal_sizes_only: bool = False,
) -> BufferPlan:
    """Give a slot to each value in `sizes`. `timeline` lists, in order, what is in use together.

    A lasting value shares with nothing, since the stages that use it can run in any order.
    """
    last_use = {value: index for index, in_use in enumerate(timeline) for value in in_use}
    slot_bytes: list[int] = []
    slots: dict[Hashable, int] = {}
    free: list[int] = []
    for index, in_use in enumerate(timeline):
        values = [value for value in dict.fromkeys(in_use) if value in sizes]
        for value in values:
            if value in slots:
                continue
            size = sizes[value]
            usable = [slot for slot in free if slot_bytes[slot] == size or not equal_sizes_only]
            if usable and value not in lasting:
                # The tightest fit, or else the slot that must grow least.
                slot = min(usable, key=lambda s: (slot_bytes[s] < size, abs(slot_bytes[s] - size)))
                free.remove(slot)
                slot_bytes[slot] = max(slot_bytes[slot], size)
            else:
                slot = len(slot_bytes)
                slot_bytes.append(size)
            slots[value] = slot
        free += [slots[v] for v in values if last_use[v] == index and v not in lasting]
    return BufferPlan(tuple(slot_bytes), slots)
