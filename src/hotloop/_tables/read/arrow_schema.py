"""A Parquet file's durations and categories. Only Arrow's schema has them, which DuckDB ignores."""

import base64
import struct

_DURATION = 18  # in Arrow's union of types
_UNITS = ("m8[s]", "m8[ms]", "m8[us]", "m8[ns]")


def arrow_types(encoded: bytes, columns: int) -> dict[int, str]:
    """By the column's place. `encoded` is a FlatBuffers message, after its length, in Base64."""
    message = base64.b64decode(encoded)
    message = message[8 if message.startswith(b"\xff" * 4) else 4 :]

    def read(kind: str, at: int) -> int:
        return int(struct.unpack_from(f"<{kind}", message, at)[0])

    def follow(at: int) -> int:
        return at + read("I", at)

    def member(table: int, number: int) -> int:
        """0 if it has its default value."""
        offsets, entry = table - read("i", table), 4 + 2 * number
        offset = read("H", offsets + entry) if entry < read("H", offsets) else 0
        return offset and table + offset

    schema = follow(member(follow(0), 2))
    fields, types = follow(member(schema, 1)), {}
    for place in range(min(columns, read("I", fields))):
        field = follow(fields + 4 + 4 * place)
        if member(field, 4):  # its dictionary
            types[place] = "category"
        elif (kind := member(field, 2)) and read("B", kind) == _DURATION:
            unit = member(follow(member(field, 3)), 0)
            types[place] = _UNITS[read("H", unit) if unit else 1]
    return types
